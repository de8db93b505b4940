"""Fabric's errors, organised by what the user can do next.

Every message is one or two short sentences: the cause, then the fix.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


class FabricError(Exception):
    """The base of every error that Fabric raises on purpose."""


class UsageError(FabricError):
    """A command, option or argument is wrong. Correct it and run it again."""


class ConfigError(UsageError):
    """A `.fabric` file or a setting is wrong."""


class TrustError(FabricError):
    """The action needs the user's word first: `--trust` or `fabric allow`."""


class NotFoundError(FabricError):
    """The named file, snapshot or sandbox does not exist."""


class ConflictError(FabricError):
    """The name is taken."""


class SnapshotError(FabricError):
    """A snapshot is damaged, too new, or could not be written."""


class TransferError(FabricError):
    """Files could not be copied."""


class SandboxError(FabricError):
    """Something failed inside a sandbox that is still there."""


class SandboxTimeoutError(SandboxError, TimeoutError):
    """Work in a sandbox ran past its timeout. For a command or code, it has the output so far."""

    stdout = stderr = ""
    results: Sequence[Any] = ()


class KernelDiedError(SandboxError):
    """The process that runs cells crashed or was killed. The sandbox and its files are still there."""


class UnreachableError(SandboxError):
    """The link to the sandbox has been down for too long to wait. Work there goes on."""


class LinkBrokenError(SandboxError):
    """The sandbox sent something that is not Fabric's protocol. Its machine may still hold files."""


class LinkClosedError(SandboxError):
    """This process has closed its link to the sandbox."""


class VersionError(FabricError):
    """The sandbox runs the agent of another release of Fabric. It is left as it is."""


class NoPythonError(SandboxError):
    """The machine has no Python that can run the agent."""


class SandboxGoneError(NotFoundError):
    """The sandbox expired, or was stopped or deleted."""


class DetachedError(FabricError):
    """Another process took the sandbox over, or left it running on its own."""


class ProviderError(FabricError):
    """The provider refused, and asking again would not help."""


class UnavailableError(ProviderError):
    """The provider lacks something on this computer: an extra, a program, a running engine."""


class AuthError(ProviderError):
    """A key, a password or a host key is missing or was refused."""


class QuotaError(ProviderError):
    """The account has reached a limit."""


class TransientError(ProviderError):
    """A fault that may pass: the network, a rate limit, a 5xx."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space that suggests the nearest choice, or "" if none is near."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word[:200].lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
