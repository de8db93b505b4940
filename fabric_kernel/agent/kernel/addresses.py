"""Where a kernel listens, as its connection file says."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from collections.abc import Sequence

_NAMES = ("shell", "iopub", "stdin", "control", "hb")


class Addresses:
    """Unix sockets in the user's own folder need no signatures. Windows has ports, which anyone can reach."""

    def __init__(self, path: str) -> None:
        self.file = f"{path}.json"
        if sys.platform == "win32":
            transport, place, self._key, numbers = "tcp", "127.0.0.1", os.urandom(32).hex(), _free_ports()
        else:
            transport, place, self._key, numbers = "ipc", path, "", [1, 2, 3, 4, 5]
        self._prefix = f"{transport}://{place}{':' if self._key else '-'}"
        self._ports = {f"{name}_port": number for name, number in zip(_NAMES, numbers, strict=True)}
        with open(self.file, "w") as file:
            json.dump({"transport": transport, "ip": place, "key": self._key, **self._ports}, file)

    def of(self, name: str) -> str:
        return f"{self._prefix}{self._ports[f'{name}_port']}"

    def sign(self, parts: Sequence[bytes]) -> bytes:
        if not self._key:
            return b""
        import hmac

        return hmac.digest(self._key.encode(), b"".join(parts), "sha256").hex().encode()

    def has_signed(self, parts: Sequence[bytes], signature: bytes) -> bool:
        if not self._key:
            return True
        import hmac

        return hmac.compare_digest(self.sign(parts), signature)


def _free_ports() -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in _NAMES]
