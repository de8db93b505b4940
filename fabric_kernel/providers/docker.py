"""Docker Engine and Docker Desktop."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fabric_kernel.config.log import log
from fabric_kernel.errors import ProviderError, TransientError, UnavailableError
from fabric_kernel.providers.containers import DockerLikeProvider
from fabric_kernel.providers.contract import Machine, Request

_PROXY_VARIABLES = {f"{kind}Proxy": f"{kind.upper()}_PROXY" for kind in ("http", "https", "ftp", "all")}


def _proxies_with_a_login(endpoint: str | None) -> list[str]:
    """The variables in which the `docker` command would hand a container a password from its config.json."""
    folder = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    try:
        sections = json.loads((folder / "config.json").read_bytes()).get("proxies") or {}
    except (OSError, ValueError):
        return []  # The command can't read it either.
    proxies = sections.get(endpoint, sections.get("default")) or {}
    return [name for key, name in _PROXY_VARIABLES.items() if "@" in (proxies.get(key) or "")]


class DockerProvider(DockerLikeProvider):
    """A machine's handle names its engine, so that `docker context use` can't send later calls elsewhere."""

    name = "docker"
    summary = "a Docker container on this computer"
    program = "docker"
    install_hint = "Install Docker Engine or Docker Desktop."
    symptoms = (
        (
            "permission denied while trying to connect",
            UnavailableError,
            "Join the `docker` group and log in again, or use rootless Docker.",
        ),
        (
            "cannot connect to the docker|error during connect|failed to connect to the docker",
            UnavailableError,
            "Start Docker Desktop, or run `sudo systemctl start docker`.",
        ),
        ("removal of container .* in progress", TransientError, "Try again."),
        ("could not select device driver", UnavailableError, "--gpu needs the NVIDIA Container Toolkit."),
        (
            "bind source path does not exist|mounts denied",
            ProviderError,
            "The engine must run on this computer, and be allowed to share that folder.",
        ),
    )

    _engine: Mapping[str, str] = {}
    """The `context` and `endpoint` that calls go to. Empty leaves the choice to the `docker` command."""

    def command(self, *arguments: str) -> Sequence[str]:
        if not self._engine:
            return super().command(*arguments)
        context, endpoint = self._engine["context"], self._engine["endpoint"]
        # The default context follows DOCKER_HOST, which another process may have set differently.
        flag = f"--host={endpoint}" if context == "default" else f"--context={context}"
        return super().command(flag, *arguments)

    async def _current_engine(self) -> dict[str, str]:
        self._engine = {}
        try:
            (context,) = await self.call_json("context", "inspect")
            return {"context": context["Name"], "endpoint": context["Endpoints"]["docker"]["Host"]}
        except (ProviderError, LookupError, TypeError, ValueError):
            # Podman's `docker` command has no contexts. Any other fault shows at the next call.
            log.debug("`docker context inspect` named no context")
            return {}

    async def create(self, request: Request) -> Machine:
        self._engine = engine = await self._current_engine()
        withheld = _proxies_with_a_login(engine.get("endpoint"))
        self.run_flags = [f"--env={spelling}=" for name in withheld for spelling in (name, name.lower())]
        forwarded = {variable.name.upper() for variable in self.target.env}
        if withheld and self.target.network is not False and forwarded.isdisjoint(withheld):
            self.host.reporter.notice(
                f"The container does not get {', '.join(withheld)} from Docker's config.json, because cells "
                f"could read the proxy's password. To pass it on, set it here and add --env {withheld[-1]}."
            )
        await super().create(request)
        return Machine(request.id, engine)

    def exec_arguments(self, machine: Machine, *, terminal: bool) -> Sequence[str]:
        self._engine = machine.handle or self._engine
        return super().exec_arguments(machine, terminal=terminal)

    async def attach(self, machine: Machine) -> None:
        self._engine = machine.handle or self._engine
        await super().attach(machine)

    async def destroy(self, machine: Machine) -> None:
        self._engine = machine.handle or self._engine
        await super().destroy(machine)

    def gpu_flags(self, wanted: str) -> Sequence[str]:
        return [f"--gpus={wanted}"]
