"""The kind of interpreter that a sandbox has, as far as wheels care."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from fabric_kernel.errors import SandboxError

_BASE_FORMAT = 1
_SHAPES = {
    "version": r"3\.\d{2}\.\d{1,3}",
    "implementation": r"[a-z]{1,20}",
    "threads": r"t?",
    "system": r"[a-z0-9]{1,20}",
    "machine": r"\w{1,20}",
    "libc": r"glibc2\.\d{1,2}|musl|darwin\d{2}|other",
}


def nonsense() -> SandboxError:
    return SandboxError("The sandbox described its packages in a way that makes no sense. Start a new one.")


class Platform(NamedTuple):
    version: str
    implementation: str
    threads: str
    """`t` for a free-threaded build."""
    system: str
    machine: str
    libc: str

    @classmethod
    def of(cls, facts: Any) -> Platform:
        """The facts come from a sandbox, and end up in folder names and uv's arguments."""
        for name, shape in _SHAPES.items():
            value = facts.get(name) if isinstance(facts, dict) else None
            if not isinstance(value, str) or not re.fullmatch(shape, value, re.ASCII):
                raise nonsense()
        return cls(**{name: facts[name] for name in _SHAPES})

    @property
    def minor(self) -> str:
        return self.version.rpartition(".")[0]

    @property
    def label(self) -> str:
        return f"Python {self.minor} on {self.system} {self.machine}"

    def base_name(self, needs: list[str]) -> str:
        kind = f"{self.implementation}{self.minor}{self.threads}-{self.system}-{self.machine}-{self.libc}"
        return f"v{_BASE_FORMAT}-{kind}-{'+'.join(needs)}"
