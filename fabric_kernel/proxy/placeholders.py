"""The stand-ins that cells find in place of secrets, and the swap between the two."""

from __future__ import annotations

import base64
import binascii
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, quote_plus

from fabric_kernel.config.hosts import HostPattern
from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.target import Target
from fabric_kernel.errors import UsageError

# A shorter value would turn up by chance in answers, which would then be changed.
_SHORTEST = 6
_MARK = "fabric-placeholder-"


@dataclass(frozen=True)
class Credential:
    name: str
    value: str = field(repr=False)
    hosts: tuple[HostPattern, ...]

    @property
    def placeholder(self) -> str:
        """The same in every sandbox, so that a client keeps working after a move.

        It is as long as the value, so that an answer in which it is swapped keeps its stated length.
        """
        size = len(self.value)
        mark = _MARK if size >= len(_MARK) + 12 else ""
        letters = base64.b32encode(hashlib.shake_128(self.name.encode()).digest(size)).decode().lower()
        return (mark + letters)[:size]


def read_credentials(target: Target, secrets: Secrets) -> list[Credential]:
    """Raises `AuthError` for a secret that is not set."""
    credentials = []
    for secret in target.secret:
        value = secrets.require(secret.name).strip()
        if len(value) < _SHORTEST or not (value.isascii() and value.isprintable()):
            raise UsageError(
                f"--secret needs {secret.name} to be one line of {_SHORTEST} or more ASCII characters. "
                "Correct it, or forward it with --env."
            )
        credentials.append(Credential(secret.name, value, tuple(map(HostPattern.parse, secret.hosts))))
    return credentials


def placeholders(target: Target, secrets: Secrets) -> dict[str, str]:
    return {each.name: each.placeholder for each in read_credentials(target, secrets)}


class Swap:
    """Puts real values into the headers of one request, and takes them out of its answer."""

    def __init__(self, credentials: Iterable[Credential]) -> None:
        self._values = {each.placeholder.encode(): each.value.encode() for each in credentials}
        self.echoes: dict[bytes, bytes] = {}
        """Each way in which an answer may spell a value, and a stand-in of the same length."""
        for placeholder, value in self._values.items():
            text, in_json = value.decode(), json.dumps(value.decode())[1:-1]
            for spelling in (
                text,
                quote(text),
                quote(text, safe=""),
                quote_plus(text),
                in_json,
                in_json.replace("/", "\\/"),
            ):
                self.echoes[spelling.encode()] = placeholder.ljust(len(spelling), b"-")

    def reveal(self, header: bytes) -> bytes:
        scheme, _, encoded = header.partition(b" ")
        if scheme.lower() == b"basic":
            try:
                login = base64.b64decode(encoded.strip(), validate=True)
            except binascii.Error:
                return _replace(header, self._values)
            if (real := _replace(login, self._values)) != login:
                self.echoes[base64.b64encode(real)] = base64.b64encode(login)
                return scheme + b" " + base64.b64encode(real)
        return _replace(header, self._values)

    def conceal(self, text: bytes) -> bytes:
        return _replace(text, self.echoes)


class ConcealedStream:
    """Takes values out of a stream, even where one is cut in two."""

    def __init__(self, swap: Swap) -> None:
        self._swap = swap
        self._held = b""

    def feed(self, data: bytes, *, is_last: bool = False) -> bytes:
        """Only an end that could be the start of a value waits for the next piece."""
        data = self._swap.conceal(self._held + data)
        cut = len(data)
        for value in () if is_last else self._swap.echoes:
            start = data.find(value[:1], max(0, len(data) - len(value) + 1))
            while start >= 0 and not value.startswith(data[start:]):
                start = data.find(value[:1], start + 1)
            cut = min(cut, start) if start >= 0 else cut
        self._held = data[cut:]
        return data[:cut]


def _replace(text: bytes, replacements: Mapping[bytes, bytes]) -> bytes:
    for old in sorted(replacements, key=len, reverse=True):
        text = text.replace(old, replacements[old])
    return text
