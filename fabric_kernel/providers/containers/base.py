"""What every container engine shares."""

from __future__ import annotations

import dataclasses
import functools
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from fabric_kernel.config.images import resolve_image
from fabric_kernel.config.target import Mount
from fabric_kernel.config.values import WORKSPACE
from fabric_kernel.errors import (
    FabricError,
    NoPythonError,
    ProviderError,
    SandboxError,
    UnavailableError,
)
from fabric_kernel.providers.cli_base import CliProvider, last_lines
from fabric_kernel.providers.containers.mounts import (
    check_guards,
    explain_file_mounts,
    make_mount_points,
    visible_mounts,
)
from fabric_kernel.providers.containers.recipe import HAS_PYTHON, INSTALL_PYTHON, Recipe
from fabric_kernel.providers.contract import Machine, Request

HOME = "/var/tmp/home"
"""The home folder in a container. Any user can make it in any image."""
ROOT = "0:0"

INSTALLER_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETGID", "SETUID", "SYS_CHROOT")
"""The capabilities that package managers need when they run as root."""

_IDLE = "trap exit TERM; while :; do sleep 86400 & wait; done"
_ENGINE_SECONDS = 10.0
_NO_SUCH_IMAGE = "Check its name and tag, and log in to its registry if it is private."


class ContainerProvider(CliProvider):
    """A container is named after its sandbox, and idles under an init while processes are run in it."""

    local = True
    runs_setup = True
    status_arguments: ClassVar[Sequence[str]]
    """The arguments of a call that succeeds only while the engine runs."""

    async def engine_problem(self) -> str | None:
        try:
            await self.call(*self.status_arguments, seconds=_ENGINE_SECONDS)
        except FabricError as error:
            return str(error)
        return None

    async def pull(self, image: str) -> None:
        """Fetch an image, given by its name or alias, and show progress."""
        image = resolve_image(image)

        def failure(output: str) -> FabricError:
            error = self.failure(output)
            if isinstance(error, UnavailableError):
                return error
            return ProviderError(f"Can't pull {image}: {last_lines(output, 1)}. {_NO_SUCH_IMAGE}")

        await self.follow(f"Pulling {image}", "image", "pull", self.pull_name(image), failure=failure)

    def pull_name(self, image: str) -> str:
        return image

    async def create(self, request: Request) -> Machine:
        request = dataclasses.replace(request, mounts=visible_mounts(request.mounts))
        make_mount_points(request.mounts)
        image = await self.find_image(self.image)
        if image is None:
            await self.pull(self.image)
            image = await self.find_image(self.image) or self.image
        recipe = Recipe.of(self.target, request.needs_python, request.mounts)
        with explain_file_mounts(request.mounts):
            await self._start_prepared(request, image, recipe)
        if sys.platform == "darwin":
            check_guards(request.mounts, await self.call("exec", request.id, "cat", "/proc/self/mountinfo"))
        return Machine(request.id)

    async def _start_prepared(self, request: Request, image: str, recipe: Recipe) -> None:
        prepared = await self.find_image(await self.prepared_name(image, recipe))
        if prepared is None and not recipe.commands:
            # Most images have Python, so try this one as it is.
            await self.start_sandbox(request, image)
            if await self._settle_in(request.id, check_python=recipe.python):
                return
            await self.remove_container(request.id)
        prepared = prepared or await self.prepare(request.id, image, recipe)
        await self.start_sandbox(request, prepared or image)
        if prepared:
            await self._settle_in(request.id, check_python=False)
        else:
            await self.install(request.id, recipe)

    async def _settle_in(self, name: str, *, check_python: bool) -> bool:
        """Makes `HOME`. Returns False if it was to check for Python and found none."""
        check = "has_python || echo missing" if check_python else ""
        script = f'{HAS_PYTHON}mkdir -p "$HOME" || exit; {check}'
        try:
            return "missing" not in await self.call("exec", name, "sh", "-c", script)
        except UnavailableError:
            raise
        except ProviderError as error:
            raise ProviderError(f"{self.image} can't run `sh`, which Fabric needs. {error}") from None

    @abstractmethod
    async def find_image(self, name: str) -> str | None:
        """The engine's reference to this image, or None if it has not been pulled."""

    @abstractmethod
    async def prepared_name(self, image: str, recipe: Recipe) -> str:
        """The name of the image that `prepare` saves. It changes with the base image's content."""

    @abstractmethod
    async def prepare(self, name: str, image: str, recipe: Recipe) -> str | None:
        """An image with the recipe installed, or None if it must be installed in the sandbox `name`."""

    @abstractmethod
    async def start_sandbox(self, request: Request, image: str) -> None:
        """Call `start` with the target's options."""

    @abstractmethod
    def mount_flag(self, mount: Mount) -> str:
        """Raises `UsageError` for a path that the engine's syntax can't hold."""

    async def start(
        self,
        name: str,
        image: str,
        mounts: Sequence[Mount],
        flags: Sequence[str],
        capabilities: Sequence[str],
    ) -> None:
        has_workspace = any(mount.destination == WORKSPACE for mount in mounts)
        await self.call_to_create(
            *("run", "--detach", "--init", f"--name={name}", "--entrypoint=sh", f"--env=HOME={HOME}"),
            *(f"--label={tag}={value}" for tag, value in self.tags(name).items()),
            *("--cap-drop=ALL", *(f"--cap-add={capability}" for capability in capabilities)),
            *(["--network=none"] if self.target.is_offline else []),
            *([f"--workdir={WORKSPACE}"] if has_workspace else []),
            *map(self.mount_flag, mounts),
            *flags,
            *(image, "-c", _IDLE),
        )

    async def destroy(self, machine: Machine) -> None:
        await self.wait_for_creation("run", f"--name={machine.id}")
        await self.remove_container(machine.id)

    @abstractmethod
    async def remove_container(self, name: str) -> None:
        """Remove the container, running or not. Harmless if there is none."""

    def exec_arguments(self, machine: Machine, *, terminal: bool) -> Sequence[str]:
        return ["exec", "--interactive", *(["--tty"] if terminal else []), machine.id]

    async def install(self, name: str, recipe: Recipe) -> None:
        """Run a recipe in a container whose user is root."""
        await self._settle_in(name, check_python=False)
        forwarded = {variable: self.host.secrets.require(variable) for variable in recipe.forwarded_names}
        for activity, script, failure in self.steps(recipe):
            # The values go through stdin, so they are on no command line and in no image.
            await self.follow(
                activity,
                *("exec", "--interactive", name, "sh", "-c", f'eval "$(cat)"\n{script}'),
                failure=failure,
                stdin=recipe.exports(forwarded).encode(),
                secrets=[*forwarded.values()],
            )

    def steps(self, recipe: Recipe) -> Iterator[tuple[str, str, Callable[[str], FabricError]]]:
        """For each script of a recipe: what to call it, the script, and how to word its failure."""
        if recipe.python:
            yield f"Preparing Python in {self.image}", INSTALL_PYTHON, self._python_failure
        for command in recipe.commands:
            yield f"Running `{command}`", command, functools.partial(self._setup_failure, command)

    def _python_failure(self, output: str) -> FabricError:
        return NoPythonError(
            f"{self.image} has no Python 3.10 or newer, and installing one failed: {last_lines(output)}. "
            f"Choose an image that has one, such as python:3.12.{self._offline_hint}"
        )

    def _setup_failure(self, command: str, output: str) -> FabricError:
        hint = self._offline_hint
        if "Read-only file system" in output:
            hint = " Setup runs as root, which may not write to your files: do that part in a cell."
        return SandboxError(f"The setup command `{command}` failed: {last_lines(output, 6)}.{hint}")

    @property
    def _offline_hint(self) -> str:
        return " With this --network there is none at all while installing." if self.target.is_offline else ""
