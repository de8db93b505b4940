"""From a target's name to the provider that serves it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from fabric_kernel.config.home import owner_id
from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.target import Target
from fabric_kernel.errors import UnavailableError
from fabric_kernel.providers import Host, Provider
from fabric_kernel.providers.registry import load_provider
from fabric_kernel.reporter import Reporter

ENGINES = ("container", "docker", "podman")
"""In the order in which `local` tries them."""


def open_provider(target: Target, root: Path, reporter: Reporter) -> Provider:
    """`root` is the workspace whose `.env` may hold the provider's key."""
    return load_provider(target.provider)(target, Host(owner_id(), Secrets(root), reporter))


def check_provider_name(name: str) -> None:
    if name != "local":
        load_provider(name)


def why_unusable(name: str, root: Path) -> str | None:
    """Instant: it asks no engine and no service."""
    if name == "local":
        problems = [why_unusable(engine, root) for engine in ("bubblewrap", *ENGINES)]
        return _no_engine(problems[:1]) if all(problems) else None
    try:
        return open_provider(Target(name), root, Reporter()).why_unusable()
    except UnavailableError as error:
        return str(error)
    except Exception as error:
        return f"The provider plugin '{name}' is broken: {type(error).__name__}: {error}."


async def settle(target: Target, root: Path) -> Target:
    """`target` with `local` replaced by the engine that serves it here."""
    if target.provider != "local":
        return target
    problems = []
    if not (target.image or target.cpus or target.memory or target.gpu):
        if not (problem := why_unusable("bubblewrap", root)):
            return dataclasses.replace(target, provider="bubblewrap")
        problems.append(problem)
    for engine in ENGINES:
        provider = open_provider(dataclasses.replace(target, provider=engine), root, Reporter())
        if provider.why_unusable():
            continue
        if not (problem := await provider.engine_problem()):
            return provider.target
        problems.append(problem)
    raise UnavailableError(_no_engine(problems))


def _no_engine(problems: Sequence[str | None]) -> str:
    said = "".join(f" {problem}" for problem in problems)
    return (
        f"`local` found no engine that works.{said} `fabric setup` helps to get Docker, Podman or bubblewrap."
    )
