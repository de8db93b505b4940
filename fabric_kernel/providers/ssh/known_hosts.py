"""Finds a host in known_hosts files, without starting `ssh-keygen` or importing asyncssh."""

from __future__ import annotations

import base64
import fnmatch
import hmac
from collections.abc import Iterator
from pathlib import Path

USER_FILES = ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]
GLOBAL_FILES = ["/etc/ssh/ssh_known_hosts"]


def name_of(host: str, port: int | None) -> str:
    return host.lower() if port in (None, 22) else f"[{host.lower()}]:{port}"


def entries(path: Path, name: str) -> Iterator[tuple[str, str]]:
    """Each marker (such as `@revoked`, or "") and public key on record for `name`."""
    try:
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return
    for words in map(str.split, lines):
        marker = words.pop(0) if words and words[0].startswith("@") else ""
        if len(words) > 2 and not words[0].startswith("#") and _matches(words[0], name):
            yield marker, " ".join(words[1:3])


def _matches(hosts: str, name: str) -> bool:
    if hosts.startswith("|1|"):
        try:
            salt, digest = map(base64.b64decode, hosts[3:].split("|"))
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), "sha1") == digest
    fitting = [pattern for pattern in hosts.lower().split(",") if _fits(pattern.lstrip("!"), name.lower())]
    return bool(fitting) and not any(pattern.startswith("!") for pattern in fitting)


def _fits(pattern: str, name: str) -> bool:
    if "*" in pattern or "?" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))
    return pattern == name
