"""`--requirements`: reads what a project declares, and has it installed. The host runs none of its code."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomllib
from packaging.requirements import InvalidRequirement, Requirement

from fabric_kernel.common.packages.distribution import canonical, short_hash
from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.errors import SandboxError, UsageError
from fabric_kernel.packages.compatibility import requirements_on
from fabric_kernel.packages.dependencies import Follower
from fabric_kernel.packages.entries import parse_entries
from fabric_kernel.packages.environment import Environment
from fabric_kernel.packages.host import host_catalog
from fabric_kernel.packages.host_python import uv_program

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[ =]*(\S+)")
_PATH_OR_URL = re.compile(r"-e\b|--editable\b|[./]|[\w+]+:|[^@;]*(/|\.(whl|zip|tar\.gz)$)")
_THE_PROJECT = re.compile(r"(?:(?:-e|--editable)[ =]*)?\./?(?:\[(.*)])?")
_NOT_ON_AN_INDEX = re.compile(r"No matching distribution|No solution found|has no pip|Failed to fetch")
_MAX_INCLUDES = 8


@dataclass
class Declared:
    """What a requirements file asks for."""

    named: list[str] = field(default_factory=list)
    located: list[str] = field(default_factory=list)
    """Paths and URLs, which only pip in the sandbox may open."""
    options: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    project: dict[str, Any] | None = None
    """The `[project]` table beside the file, if that folder is a package."""


async def install_requirements(
    environment: Environment, file: Path, root: Path, noted: str
) -> list[Requirement]:
    """Returns the limits that the file sets on versions. `noted` is the digest of what the layer has."""
    declared = await asyncio.to_thread(read_requirements, file, root)
    # An editable install holds the workspace's path.
    if (digest := short_hash(repr([declared, environment.link.workspace]))) != noted:
        await _install(environment, declared, file, root)
        await environment.link.call(packages_requests.note_requirements, digest=digest)
    return list(requirements_on(environment.platform, [*declared.named, *declared.constraints]))


async def _install(environment: Environment, declared: Declared, file: Path, root: Path) -> None:
    environment.reporter.progress(f"Installing what {file.name} declares")
    folder = file.parent.resolve().relative_to(root).as_posix()

    async def pip(lines: list[str], *, dependencies: bool) -> str:
        return await environment.link.call(
            packages_requests.pip_install,
            lines=[*declared.options, *lines],
            constraints=declared.constraints,
            folder=folder,
            dependencies=dependencies,
        )

    everything = [*declared.named, *declared.located]
    if everything and (failure := await pip(everything, dependencies=True)):
        if not _NOT_ON_AN_INDEX.search(failure):
            raise _refusal(file, failure)
        await _through_the_host(environment, declared, file)
        if declared.located and (failure := await pip(declared.located, dependencies=False)):
            raise _refusal(file, failure)
    if (project := declared.project) is not None and (failure := await pip(["-e ."], dependencies=False)):
        if not _NOT_ON_AN_INDEX.search(failure):
            raise _refusal(file, failure)
        await environment.link.call(
            packages_requests.link_project,
            folder=folder,
            name=canonical(str(project.get("name", file.parent.name))),
            version=str(project.get("version", "0")),
            scripts=project.get("scripts", {}),
        )


def read_requirements(file: Path, root: Path) -> Declared:
    """`root` is the workspace. A sandbox may have written these files, so none may lead out of it."""
    text, manifest = _read(file, root), file.with_name("pyproject.toml")
    try:
        settings = tomllib.loads(_read(manifest, root)) if manifest.exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"--requirements: {manifest} is not valid TOML ({error}). Correct it.") from None
    project, declared = settings.get("project", {}), Declared()
    is_package = "build-system" in settings or file.with_name("setup.py").exists()
    if settings.get("tool", {}).get("uv", {}).get("package", is_package):
        declared.project = project
    if file.name == "uv.lock":
        text = _export(file)
    elif file.name == "pyproject.toml":
        if "dependencies" in project.get("dynamic", ["dependencies"] if not project else []):
            text = "-e ."  # Only its build backend knows them.
        else:
            text = "\n".join(project.get("dependencies", ()))
    elif file.suffix not in (".txt", ".in"):
        raise UsageError(
            f"--requirements: Give a uv.lock, pyproject.toml or requirements.txt, not {file.name}."
        )
    _parse(text, file, root, declared, project)
    return declared


def _parse(
    text: str, file: Path, root: Path, into: Declared, project: dict[str, Any], depth: int = 0
) -> None:
    for raw in text.replace("\\\n", " ").splitlines():
        if not (line := re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", raw).strip()):
            continue
        if include := _INCLUDE.fullmatch(line):
            other = file.parent / include[2]
            if depth == _MAX_INCLUDES or other.resolve().suffix not in (".txt", ".in"):
                raise UsageError(f"--requirements: {file.name} can't include {include[2]}. Remove that line.")
            limits = Declared()
            is_constraint = include[1] in ("-c", "--constraint")
            _parse(_read(other, root), other, root, limits if is_constraint else into, project, depth + 1)
            into.constraints += limits.named
        elif (own := _THE_PROJECT.fullmatch(line)) and "dependencies" in project:
            into.project = project
            into.named += project["dependencies"]
            for extra in (own[1] or "").split(","):
                into.named += project.get("optional-dependencies", {}).get(extra.strip(), ())
        elif _PATH_OR_URL.match(line):
            into.located.append(line)
        elif line.startswith("-"):
            into.options += [] if line == "--require-hashes" else [line]
        else:
            try:
                (into.located if Requirement(line).url else into.named).append(line)
            except InvalidRequirement:
                raise UsageError(
                    f"--requirements: {line[:80]!r} in {file.name} is not a requirement. Correct it."
                ) from None


def _read(file: Path, root: Path) -> str:
    if not file.resolve().is_relative_to(root):
        raise UsageError(f"--requirements: {file} is outside the workspace. Move it into {root}.")
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UsageError(f"--requirements: Can't read {file}: {error.strerror}. Check the path.") from None


def _export(lock: Path) -> str:
    """With `--frozen`, uv neither resolves nor builds."""
    flags = "--frozen --offline --no-config --no-hashes --no-header --no-annotate --no-emit-project"
    command = [uv_program() or "uv", "export", *flags.split(), "--python", sys.executable]
    env = os.environ | {"NO_COLOR": "1"}
    done = subprocess.run(command, cwd=lock.parent, env=env, capture_output=True, text=True)
    if done.returncode:
        said = " ".join(done.stderr.split())[-300:]
        raise UsageError(f"--requirements: uv can't read {lock} ({said}). Run `uv lock`.")
    return done.stdout


async def _through_the_host(environment: Environment, declared: Declared, file: Path) -> None:
    """Where a requirement leaves the version open, prefer this computer's: those work together."""
    at_home = parse_entries((await asyncio.to_thread(host_catalog))["packages"])
    known = {
        name: dataclasses.replace(entry, marks=(), digest="")
        for name, entry in at_home.items()
        if not entry.private
    }
    required, constraints = (
        list(requirements_on(environment.platform, lines)) for lines in (declared.named, declared.constraints)
    )
    outcome = await Follower(environment, known, None).satisfy(required, constraints)
    if outcome.problems:
        raise SandboxError(f"{file.name} can't be met. {' '.join(outcome.problems.values())}")


def _refusal(file: Path, pip_said: str) -> SandboxError:
    last_lines = " ".join(" ".join(pip_said.strip().splitlines()[-8:]).split())[-600:]
    return SandboxError(
        f"What {file.name} declares could not be installed. Correct it. pip said: {last_lines}"
    )
