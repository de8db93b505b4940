"""A target: a provider and the options that a sandbox there is made with."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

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
class Target:
    """An option that the user did not give is None or empty. Durations are seconds, sizes bytes."""

    provider: str
    address: str | None = None
    """`[user@]host[:port]` of an `ssh://` target."""
    image: str | None = None
    python: str | None = None
    cpus: float | None = None
    memory: int | None = None
    gpu: str | None = None
    ttl: float | None = None
    keep_running: float | None = None
    network: bool | tuple[str, ...] | None = None
    env: tuple[EnvVar, ...] = ()
    mount: tuple[Mount, ...] = ()
    link: tuple[DataLink, ...] = ()
    setup: tuple[str, ...] = ()
    name: str | None = None
    identity: str | None = None
    ssh_config: str | None = None
    exec: str | None = None
    context: str | None = None
    namespace: str | None = None
    pod: str | None = None
    pod_template: str | None = None
    cloud: bool | None = None

    @property
    def label(self) -> str:
        """The target as the user types it, without options."""
        return f"{self.provider}://{self.address}" if self.address else self.provider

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
        frozen: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        return cls(**frozen)
