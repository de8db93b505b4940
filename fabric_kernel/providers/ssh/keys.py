"""The user's private keys. A passphrase is asked for only once a host has agreed to its key."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path

import asyncssh
from asyncssh import SSHCertificate, SSHKey, SSHKeyPair

from fabric_kernel.errors import AuthError

Ask = Callable[[str], Awaitable[str | None]]
"""Asks the user for a secret. Gives None where nobody can answer."""

_PASSPHRASE_TRIES = 3

# By the content of their files. Reconnecting then needs nobody, and no passphrase is kept.
_unlocked: dict[bytes, SSHKey] = {}


async def unlock(path: Path, ask: Ask) -> SSHKey:
    """The key in that file. Raises `AuthError` with the reason why it can't be had."""
    try:
        content = path.read_bytes()
        return _unlocked.get(content) or await asyncio.to_thread(asyncssh.import_private_key, content)
    except OSError as error:
        raise AuthError(f"Can't read the key {path}: {error.strerror}. Correct its path.") from error
    except ValueError as error:
        if "passphrase" not in str(error).lower():
            raise AuthError(f"{path} is not a private key. Name one with --identity.") from error
    for attempt in range(_PASSPHRASE_TRIES):
        passphrase = await ask(f"{'Wrong passphrase. ' if attempt else ''}Passphrase for {path}: ")
        if not passphrase:
            raise AuthError(f"The key {path} needs its passphrase. Run a cell to type it, or use ssh-add.")
        with contextlib.suppress(ValueError):
            _unlocked[content] = await asyncio.to_thread(asyncssh.import_private_key, content, passphrase)
            return _unlocked[content]
    raise AuthError(f"Wrong passphrase for {path}. Try again, or load the key with ssh-add.")


def public_half(path: Path) -> SSHKey | None:
    """Found without a passphrase, in the key's file or beside it."""
    for candidate in (path, Path(f"{path}.pub")):
        try:
            return asyncssh.read_public_key(candidate)
        except (OSError, ValueError):
            continue
    return None


def certificates_for(key: SSHKey, paths: list[Path]) -> list[SSHCertificate]:
    found = []
    for path in paths:
        try:
            found.append(asyncssh.read_certificate(path))
        except (OSError, ValueError):
            continue
    return [certificate for certificate in found if certificate.key.public_data == key.public_data]


class DeferredKey(SSHKeyPair):
    """Offered by its public half. The private half is fetched when the host wants a signature."""

    def __init__(
        self,
        public: SSHKey,
        certificate: SSHCertificate | None,
        fetch: Callable[[], Awaitable[SSHKey | None]],
    ) -> None:
        kind, signatures = public.algorithm, public.sig_algorithms
        super().__init__(kind, kind, signatures, signatures, public.public_data, None, certificate)
        self._fetch = fetch

    async def sign_async(self, data: bytes) -> bytes:
        key = await self._fetch()
        if key is None:
            raise ValueError("The key stays locked.")  # asyncssh then goes on to the next one.
        # A hardware key waits here for a touch.
        return await asyncio.to_thread(key.sign, data, self.sig_algorithm)
