"""Provider keys and forwarded values: from the host's environment, else the workspace's `.env`."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path

from fabric_kernel.config.text import read_text
from fabric_kernel.errors import AuthError


class Secrets:
    def __init__(self, workspace: Path) -> None:
        self.env_file = workspace / ".env"

    def get(self, name: str) -> str | None:
        return os.environ.get(name) or self.from_file().get(name) or None

    def require(self, name: str) -> str:
        value = self.get(name)
        if value is None:
            raise AuthError(self.how_to_set(name))
        return value

    def how_to_set(self, name: str) -> str:
        places = f"in the environment that starts Jupyter, or in {self.env_file}"
        text = self._text()
        if named := re.search(rf"(?im)^[^#=\n]*?\b{re.escape(name)}\b", text):
            line = text.count("\n", 0, named.end()) + 1
            return f"{name} is not set, as line {line} of .env is not {name}=VALUE. Set it {places}."
        return f"{name} is not set. Set it {places}."

    def from_file(self) -> dict[str, str]:
        if not (text := self._text()):
            return {}
        from dotenv import dotenv_values

        values = dotenv_values(stream=io.StringIO(text), interpolate=False)
        return {name: value for name, value in values.items() if value is not None}

    def known_values(self) -> dict[str, str]:
        """By value, the name of each variable that looks like a key and is too long to turn up by chance."""
        return {
            value: name
            for name, value in (*os.environ.items(), *self.from_file().items())
            if re.search(r"(KEY|TOKEN|SECRET|PASSWORD)$", name)
            and len(value) >= 12
            and not os.path.isabs(value)
        }

    def _text(self) -> str:
        return read_text(self.env_file) if self.env_file.is_file() else ""
