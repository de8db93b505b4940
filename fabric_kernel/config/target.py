"""A target: a provider and the options that a sandbox there is made with."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

LOCAL_ISOLATED = frozenset({"local", "bubblewrap", "container", "docker", "podman"})
"""The providers that run on this computer and keep cells away from it."""


@dataclass(frozen=True)
class Mount:
    source: str
    """An absolute path on the host."""
    destination: str
    read_only: bool = False


@dataclass(frozen=True)
class DataLink:
    path: str
    """Data that is already on the remote machine."""
    destination: str
    """Where it appears, relative to the workspace."""


@dataclass(frozen=True)
class EnvVar:
    name: str
    value: str | None = None
    """None forwards the host's value, which is secret and so is never stored here."""


@dataclass(frozen=True)
class Secret:
    name: str
    hosts: tuple[str, ...]
    """Each is `HOST` or `HOST:PORT`. Only requests to these get the value."""


@dataclass(frozen=True)
class Target:
    """An option that the user did not give is None or empty. Durations are seconds, sizes bytes."""

    provider: str
    address: str | None = None
    """`[user@]host[:port]` of an `ssh://` or `slurm://` target."""
    image: str | None = None
    python: str | None = None
    cpus: float | None = None
    memory: int | None = None
    gpu: str | None = None
    ttl: float | None = None
    keep_running: float | None = None
    network: bool | Literal["host"] | tuple[str, ...] | None = None
    """`host` is this computer's own network, with its loopback."""
    secret: tuple[Secret, ...] = ()
    proxy: bool | None = None
    env: tuple[EnvVar, ...] = ()
    mount: tuple[Mount, ...] = ()
    link: tuple[DataLink, ...] = ()
    dir: str | None = None
    """The project's folder on the machine. It begins with `/` or `~`."""
    setup: tuple[str, ...] = ()
    requirements: str | None = None
    """An absolute path on the host."""
    name: str | None = None
    identity: str | None = None
    ssh_config: str | None = None
    home: str | None = None
    """The folder for Fabric's own files on an SSH host or a cluster."""
    queue: str | None = None
    account: str | None = None
    slurm: str | None = None
    """More arguments for `sbatch`, quoted as for a shell."""
    exec: str | None = None
    context: str | None = None
    namespace: str | None = None
    pod: str | None = None
    pod_template: str | None = None
    kernel: str | None = None
    rootfs: str | None = None
    cloud: bool | None = None

    @property
    def label(self) -> str:
        """The target as the user types it, without options."""
        return f"{self.provider}://{self.address}" if self.address else self.provider

    @property
    def allowed_hosts(self) -> tuple[str, ...] | None:
        return self.network if isinstance(self.network, tuple) else None

    @property
    def is_limited(self) -> bool:
        return self.network is False or self.allowed_hosts is not None

    @property
    def list_needs_proxy(self) -> bool:
        """Whether the host's proxy holds a `--network` list. No engine on this computer can."""
        return self.allowed_hosts is not None and self.provider in LOCAL_ISOLATED

    @property
    def is_offline(self) -> bool:
        """Whether the machine must get no network of its own."""
        return self.network is False or self.list_needs_proxy

    @property
    def needs_proxy(self) -> bool:
        """Whether some of its requests go through this computer, and so fail without it."""
        return bool(self.secret or self.proxy) or self.list_needs_proxy

    def given_options(self) -> dict[str, Any]:
        """The options that are set, by field name."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del values["provider"], values["address"]
        return {name: value for name, value in values.items() if value is not None and value != ()}

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Target:
        known = {field.name for field in dataclasses.fields(cls)}
        values = {name: value for name, value in stored.items() if name in known}
        for name, kind in (("env", EnvVar), ("mount", Mount), ("link", DataLink)):
            values[name] = [kind(**item) for item in values.get(name, ())]
        values["secret"] = [Secret(each["name"], tuple(each["hosts"])) for each in values.get("secret", ())]
        frozen: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        return cls(**frozen)
