"""Turns the agent's failures into the host's errors."""

from __future__ import annotations

from fabric_kernel import errors
from fabric_kernel.common.errors import AgentError

_KINDS: dict[str, type[errors.FabricError]] = {
    "not-found": errors.NotFoundError,
    "usage": errors.UsageError,
    "transfer": errors.TransferError,
    "snapshot": errors.SnapshotError,
    "timeout": errors.SandboxTimeoutError,
    "crash": errors.KernelDiedError,
    "gone": errors.SandboxGoneError,
}


def translate(error: AgentError) -> errors.FabricError:
    return _KINDS.get(error.kind, errors.SandboxError)(str(error)[:4000])
