"""What `ssh` wrote to stderr during a login, and the error that it amounts to."""

from __future__ import annotations

import re
import shlex
from collections import deque

from fabric_kernel.errors import AuthError, ConfigError, FabricError, ProviderError, TransientError
from fabric_kernel.providers.ssh.config import HostConfig, ssh_command
from fabric_kernel.providers.ssh.shell import printable

_DEBUG = re.compile(
    r"debug\d: |OpenSSH_\S+.*SSL|Authenticated (to|using|with) |Transferred: |Bytes per second"
)
_FINGERPRINT = re.compile(r"SHA256:[\w+/]{43}")
_OFFERED = re.compile(r"debug1: Offering public key: (.*?) \S+ SHA256:")
_AFTERMATH = re.compile(
    r"kex_exchange_identification|banner exchange|Connection (closed by|to) UNKNOWN|stdio forwarding failed"
)


class Transcript:
    """`ssh` runs with `LogLevel=DEBUG1`, which names the host's key and the keys offered."""

    def __init__(self, config: HostConfig) -> None:
        self.host_answered = False
        self._config = config
        self._lines: deque[str] = deque(maxlen=40)
        self._offered: dict[str, None] = {}
        self._fingerprint = ""

    def add(self, line: str) -> bool:
        """Returns whether the line is one that `ssh` in a terminal would have shown."""
        if not _DEBUG.match(line):
            self._lines.append(line.strip())
            return True
        self.host_answered |= line.startswith("debug1: Remote protocol version")
        if offered := _OFFERED.match(line):
            self._offered[offered[1] or "in the agent"] = None
        elif "Server host " in line and (found := _FINGERPRINT.search(line)):
            self._fingerprint = found[0]
        return False

    def unknown_key(self, said: str) -> AuthError:
        """`said` is the question that `ssh` asked about the key, or its refusal."""
        named = re.search(r"authenticity of host '(\S+?)[ ']|host key is known for (\S+)", said)
        name = (named[1] or named[2]) if named else self._config.key_name
        found = _FINGERPRINT.search(said)
        if fingerprint := found[0] if found else self._fingerprint:
            fingerprint = f": {fingerprint}"
        route = self._config.route
        flags = [word for word in ssh_command(route)[1:-2] if not word.startswith("-o")]
        command = shlex.join(
            ["ssh", "-oStrictHostKeyChecking=accept-new", *flags, route.address.host, "true"]
        )
        if not self.host_answered:
            command = "ssh to that jump host in a terminal"
        return AuthError(
            f"The host key of {printable(name)} is unknown{fingerprint}. "
            f"If that is the right host, run: {command}"
        )

    def nobody_to_ask(self, prompt: str) -> AuthError:
        if "(yes/no" in prompt:
            return self.unknown_key(prompt)
        if key := re.match(r"Enter passphrase for key '(.*)'", prompt):
            return AuthError(f"The key {key[1]} needs its passphrase. Run a cell to type it, or use ssh-add.")
        return AuthError(
            f"{self._key_refusal()}, and nobody is there to type a password or code. "
            "Run a cell to be asked, or name a key that it accepts with --identity."
        )

    def no_answer(self) -> TransientError:
        return self._unreachable("no answer in time")

    def failure(self, *, typed: bool, wrong_passphrase: str | None) -> FabricError:
        """Why `ssh` ended without logging in."""
        said, who = "\n".join(self._lines), self._config.address
        telling = [line for line in self._lines if line and not _AFTERMATH.match(line)] or list(self._lines)
        last = printable(telling[-1] if telling else "no message").rstrip(".")
        if "REVOKED" in said or "revoked by file" in said:
            return AuthError(f"The host key of {who.host} is revoked. Ask its owner for the current one.")
        if "IDENTIFICATION HAS CHANGED" in said:
            return self._changed_key(said)
        if "Host key verification failed" in said:
            return self.unknown_key(said)
        if denied := re.search(r"(\S+): Permission denied \((.*)\)|authentication failures", said):
            if wrong_passphrase:
                return AuthError(f"Wrong passphrase for {wrong_passphrase}. Try again, or use ssh-add.")
            if typed:
                return AuthError(f"{who} refused the password or code. Run the cell again to retype it.")
            if bad := re.search(r'Load key "(.*)": (.*)', said):
                return AuthError(
                    f"{printable(bad[1])} is not a private key that `ssh` can use ({printable(bad[2])}). "
                    "Correct that, or name another with --identity."
                )
            if re.search("password|keyboard-interactive", denied[2] or ""):
                return self.nobody_to_ask("")
            cause = self._key_refusal() if self.host_answered else f"The jump host refused you ({last})"
            return AuthError(f"{cause}. Check the user name, or name a key that it accepts with --identity.")
        if "jumphost loop" in said:
            return ConfigError(f"The ProxyJump for {who.host} leads back to itself. Correct the SSH config.")
        if "Unable to negotiate" in said:
            return ProviderError(f"Can't agree on encryption with {who.host}: {last}. Check the SSH config.")
        if "administratively prohibited" in said:
            return ProviderError(f"The jump host won't forward to {who.host}. Ask its owner to allow it.")
        return self._unreachable(re.sub(r"^ssh: (connect to host \S+ port \d+: )?", "", last))

    def _key_refusal(self) -> str:
        offered = printable(", ".join(self._offered))
        return f"{self._config.address} {f'refused the key {offered}' if offered else 'was offered no key'}"

    def _changed_key(self, said: str) -> AuthError:
        name = re.search(r"Host key for (\S+) has changed", said)
        file = re.search(r"Offending \S+ key in (.*):\d+", said)
        new = _FINGERPRINT.search(said)
        host = printable(name[1]) if name else self._config.key_name
        forget = shlex.join(["ssh-keygen", "-R", host, *(["-f", printable(file[1])] if file else [])])
        return AuthError(
            f"The host key of {host} has changed to {new[0] if new else 'another'}, so this may be "
            f"another machine. If its owner confirms the change, run: {forget}"
        )

    def _unreachable(self, reason: str) -> TransientError:
        address = self._config.address
        way = " through its ProxyCommand" if self._config.get("proxycommand") else ""
        return TransientError(
            f"Can't reach {address.host}:{address.port}{way}: {reason}. "
            "Check the address, the network, and that sshd runs."
        )
