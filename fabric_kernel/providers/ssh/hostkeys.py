"""Checks a host's key against the known_hosts files."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from asyncssh import SSHKey, import_public_key
from asyncssh.public_key import get_default_certificate_algs, get_default_public_key_algs

from fabric_kernel.errors import AuthError
from fabric_kernel.providers.ssh import known_hosts
from fabric_kernel.providers.ssh.config import HostConfig, read_config
from fabric_kernel.providers.ssh.route import Route

_ACCEPTS_NEW = ("accept-new", "no", "off", "false")


class HostKeys:
    """What is on record for one host. A key that has changed is refused whatever the config says."""

    def __init__(self, route: Route, config: HostConfig) -> None:
        address = config.address
        plain = config.get("HostKeyAlias") or address.host.lower()
        has_port = address.port != 22 and not config.get("HostKeyAlias")
        self._name = f"[{plain}]:{address.port}" if has_port else plain
        self._accepts_new = str(config.get("StrictHostKeyChecking")).lower() in _ACCEPTS_NEW
        user_files = config.paths("UserKnownHostsFile", known_hosts.USER_FILES)
        self._file_for_new = user_files[0] if user_files else Path(os.devnull)
        self._file_with_old: Path | None = None

        self.trusted: list[SSHKey] = []
        self.authorities: list[SSHKey] = []
        self.revoked: list[SSHKey] = []
        by_marker = {"": self.trusted, "@cert-authority": self.authorities, "@revoked": self.revoked}
        trusted_without_port: list[SSHKey] = []
        for path in [*user_files, *config.paths("GlobalKnownHostsFile", known_hosts.GLOBAL_FILES)]:
            for marker, key in _entries(path, self._name):
                by_marker.get(marker, []).append(key)
            if self.trusted and not self._file_with_old:
                self._file_with_old = path
            for marker, key in _entries(path, plain) if has_port else ():
                (by_marker.get(marker, []) if marker else trusted_without_port).append(key)
        self.trusted = self.trusted or trusted_without_port

        if route.shares_key_with:
            other = dataclasses.replace(route, address=route.shares_key_with, shares_key_with=None)
            self.trusted += HostKeys(other, read_config(other)).trusted

    @property
    def algorithms(self) -> list[str]:
        """Those on record first; the rest too, so that a key of a new kind is seen and reported."""
        certified = get_default_certificate_algs() if self.authorities else []
        on_record = [name for key in self.trusted for name in key.sig_algorithms]
        supported = get_default_public_key_algs()
        ordered = sorted(supported, key=lambda name: (name not in on_record, name != b"ssh-ed25519"))
        return [name.decode() for name in (*certified, *ordered)]

    def check_unlisted(self, key: SSHKey) -> None:
        """Raise `AuthError` unless the config lets this key, which is not on record, be added."""
        if self._file_with_old:
            forget = shlex.join(["ssh-keygen", "-R", self._name, "-f", str(self._file_with_old)])
            raise AuthError(
                f"The host key of {self._name} has changed to {key.get_fingerprint()}, so this may be "
                f"another machine. If its owner confirms the change, run: {forget}"
            )
        if not self._accepts_new:
            trust = f"echo {shlex.quote(self._line(key))} >> {shlex.quote(str(self._file_for_new))}"
            raise AuthError(
                f"The host key of {self._name} is unknown: {key.get_fingerprint()}. If that is the right "
                f"fingerprint, run: {trust}"
            )

    def add(self, key: SSHKey) -> str | None:
        """Record a key that the host has proved to hold. Returns what to tell the user."""
        path = self._file_for_new
        if path == Path(os.devnull):
            return None
        described = f"the host key of {self._name} ({key.get_fingerprint()}) to {path}"
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            unfinished = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
            with path.open("a", encoding="utf-8") as file:
                file.write("\n" * unfinished + self._line(key) + "\n")
        except OSError as error:
            return f"Could not add {described}: {error.strerror}."
        return f"Added {described}."

    def _line(self, key: SSHKey) -> str:
        return " ".join([self._name, *key.export_public_key().decode().split()[:2]])


def _entries(path: Path, name: str) -> Iterator[tuple[str, SSHKey]]:
    for marker, text in known_hosts.entries(path, name):
        with contextlib.suppress(ValueError):
            yield marker, import_public_key(text)
