"""`[user@]host[:port]`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from fabric_kernel.errors import UsageError

# No leading dash and nothing special to a shell: both parts reach `ssh` and a ProxyCommand.
_FORM = re.compile(
    r"(?:(?P<user>\w[\w.+@-]{0,254})@)?"
    r"(?:(?P<name>\w[\w.+-]{0,254})|\[(?P<ipv6>[0-9A-Fa-f:.]{2,45}(?:%\w+)?)\])"
    r"(?::(?P<port>[0-9]{1,5}))?/?"
)


@dataclass(frozen=True)
class Address:
    host: str
    user: str | None = None
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> Address:
        found = _FORM.fullmatch(text.removeprefix("ssh://"))
        if not found or not 0 < int(found["port"] or 22) < 65536:
            # The text is not repeated, since a common mistake is to put a password in it.
            raise UsageError(
                "That is not an SSH address. Write ssh://[user@]host[:port], as in ssh://me@lab."
            )
        port = int(found["port"]) if found["port"] else None
        return cls(found["name"] or found["ipv6"], found["user"], port)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return (f"{self.user}@" if self.user else "") + host + (f":{self.port}" if self.port else "")
