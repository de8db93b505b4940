"""One attempt to log in to one host: its key, our keys, and the prompts."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import asyncssh
from asyncssh import SSHKey, SSHKeyPair

from fabric_kernel.errors import AuthError
from fabric_kernel.providers.ssh.config import HostConfig
from fabric_kernel.providers.ssh.hostkeys import HostKeys
from fabric_kernel.providers.ssh.keys import DeferredKey, certificates_for, public_half, unlock
from fabric_kernel.providers.ssh.route import Route
from fabric_kernel.providers.ssh.shell import printable
from fabric_kernel.reporter import Reporter

_USUAL_KEYS = [f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa", "ed25519_sk", "ecdsa_sk")]
_LOGIN_SECONDS = 60


class Login(asyncssh.SSHClient):
    """Each password or code is asked for once, sent once and forgotten."""

    deadline: asyncio.Timeout
    """Set by the caller. It does not run while the user types."""

    def __init__(self, route: Route, config: HostConfig, reporter: Reporter) -> None:
        self.host_keys = HostKeys(route, config)
        self.needed_typing = False
        self.unanswered = False
        """A prompt was shown, and no answer has come."""
        self.host_key_error: AuthError | None = None
        self._route, self._config, self._reporter = route, config, reporter
        self._new_host_key: SSHKey | None = None
        self._agent: asyncssh.SSHAgentClient | None = None
        self._tried_methods: set[str] = set()
        self._offered: list[str] = []
        self._key_error: AuthError | None = None
        self._unlock_error: AuthError | None = None

    def allow(self, seconds: float | None) -> None:
        with contextlib.suppress(RuntimeError):  # The attempt is over already.
            self.deadline.reschedule(seconds and asyncio.get_running_loop().time() + seconds)

    def finish(self) -> None:
        if self._agent:
            self._agent.close()

    def refusal(self) -> AuthError:
        """Why the host did not let us in."""
        who = self._config.address
        if self.needed_typing:
            return AuthError(f"{who} refused the password or code. Run the cell again to retype it.")
        if error := self._unlock_error or (None if self._offered else self._key_error):
            return error
        cause = f"refused the key {', '.join(self._offered)}" if self._offered else "was offered no key"
        if not self._can_ask and self._tried_methods & {"password", "keyboard-interactive"}:
            return AuthError(
                f"{who} {cause}, and nobody is there to type a password or code. "
                "Run a cell to be asked, or name a key that it accepts with --identity."
            )
        return AuthError(
            f"{who} {cause}. Check the user name, or name a key that it accepts with --identity."
        )

    def validate_host_public_key(self, host: str, addr: str, port: int, key: SSHKey) -> bool:
        if key in self.host_keys.trusted:
            return True
        try:
            self.host_keys.check_unlisted(key)
        except AuthError as error:
            self.host_key_error = error
            return False
        # The keys are exchanged again after each gigabyte or hour: only the same one will do then.
        self._new_host_key = self._new_host_key or key
        return key == self._new_host_key

    def validate_host_ca_key(self, host: str, addr: str, port: int, key: SSHKey) -> bool:
        return key in self.host_keys.authorities

    def begin_auth(self, username: str) -> None:
        self.allow(_LOGIN_SECONDS)
        if self._new_host_key and (outcome := self.host_keys.add(self._new_host_key)):
            self._reporter.notice(outcome)

    async def public_key_auth_requested(self) -> list[SSHKeyPair] | None:
        if not self._first_try("publickey"):
            return None
        identity = self._route.identity
        files = [identity] if identity else self._config.paths("IdentityFile", _USUAL_KEYS)
        if not identity and not self._config.get("IdentityFile"):
            files = [path for path in files if path.exists()]
        in_agent = await self._agent_keys()
        held: list[SSHKeyPair] = []
        on_disk: list[SSHKeyPair] = []
        for path in files:
            if public := await self._public_half(path):
                self._offered.append(str(path))
                same = [pair for pair in in_agent if pair.key_public_data == public.public_data]
                in_agent = [pair for pair in in_agent if pair not in same]
                held += same
                on_disk += self._pairs(path, public, same)
        if identity or self._config.get("IdentitiesOnly"):
            in_agent = []
        if in_agent:
            self._offered.append(f"in the agent ({len(in_agent)})")
        # Hosts allow few tries, so keys that the config names go before the agent's others.
        named = bool(self._config.get("IdentityFile"))
        return [*held, *on_disk, *in_agent] if named else [*held, *in_agent, *on_disk]

    async def password_auth_requested(self) -> str | None:
        if not self._first_try("password"):
            return None
        return await self._ask_for_host("Password:")

    def kbdint_auth_requested(self) -> str | None:
        return "" if self._first_try("keyboard-interactive") and self._can_ask else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        answers = []
        for prompt, _ in prompts:
            answer = await self._ask_for_host(printable(f"{instructions} {prompt}", limit=600))
            if answer is None:
                return None
            answers.append(answer)
        return answers

    @property
    def _can_ask(self) -> bool:
        return self._reporter.can_ask and str(self._config.get("BatchMode")).lower() != "yes"

    def _first_try(self, method: str) -> bool:
        first = method not in self._tried_methods
        self._tried_methods.add(method)
        return first

    async def _ask(self, prompt: str) -> str | None:
        if not self._can_ask:
            return None
        self.allow(None)
        self.unanswered = True
        answer = await self._reporter.ask(prompt, secret=True)
        self.unanswered = False
        self.allow(_LOGIN_SECONDS)
        return answer

    async def _ask_for_host(self, prompt: str) -> str | None:
        # The name in front keeps a host's prompt from passing for one of ours.
        answer = await self._ask(f"({self._config.address}) {prompt} ")
        self.needed_typing |= answer is not None
        return answer

    async def _agent_keys(self) -> list[SSHKeyPair]:
        path = self._config.get("IdentityAgent", "SSH_AUTH_SOCK")
        if path is None:
            return []
        if path == "SSH_AUTH_SOCK" or path.startswith("$"):
            path = os.environ.get(path.removeprefix("$"), "")
        self._agent = asyncssh.SSHAgentClient(os.path.expanduser(path))
        try:
            return list(await self._agent.get_keys())
        except (OSError, ValueError):
            return []

    async def _public_half(self, path: Path) -> SSHKey | None:
        try:
            return await asyncio.to_thread(public_half, path) or await unlock(path, self._ask)
        except AuthError as error:
            self._key_error = self._key_error or error
            return None

    def _pairs(self, path: Path, public: SSHKey, in_agent: list[SSHKeyPair]) -> list[SSHKeyPair]:
        """Ways to offer a key: with each certificate, then bare. The agent signs where it holds the key."""
        paths = [*self._config.paths("CertificateFile", []), Path(f"{path}-cert.pub")]
        certificates = certificates_for(public, paths)
        if in_agent:
            return [_certified(in_agent[0], certificate) for certificate in certificates]
        fetch = functools.partial(self._private_half, path)
        return [DeferredKey(public, certificate, fetch) for certificate in (*certificates, None)]

    async def _private_half(self, path: Path) -> SSHKey | None:
        try:
            return await unlock(path, self._ask)
        except AuthError as error:
            self._unlock_error = error
            return None


def _certified(pair: SSHKeyPair, certificate: asyncssh.SSHCertificate) -> SSHKeyPair:
    pair = copy.copy(pair)
    pair.set_certificate(certificate)
    return pair
