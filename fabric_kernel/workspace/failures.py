"""Turns the faults of the file code that the host shares with the agent into the host's errors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fabric_kernel.common.errors import AgentError
from fabric_kernel.errors import FabricError, TransferError
from fabric_kernel.link.failures import translate


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except FabricError:
        raise
    except AgentError as error:
        raise translate(error) from error
    except OSError as error:
        from fabric_kernel.common.files.receiver import DISK_FULL
        from fabric_kernel.common.files.sender import reason_of

        if error.errno in DISK_FULL:
            raise TransferError("This computer's disk is full. Free some space, then try again.") from error
        where = f"'{error.filename}'" if isinstance(error.filename, str) else "a file"
        message = (
            f"Can't use {where} on this computer: {reason_of(error)}. Check the path and its permissions."
        )
        raise TransferError(message) from error
