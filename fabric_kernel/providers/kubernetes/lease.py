"""Renews a pod's lease through one `kubectl exec` that stays open.

Each new call needs a valid login, and an open stream does not, so a token that expires ends no cell.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence

from fabric_kernel.errors import TransientError
from fabric_kernel.providers.kubernetes.pods import RENEW
from fabric_kernel.providers.processes import LocalProcess

_ANSWER_SECONDS = 20.0
_SCRIPT = (
    f'renew() {{ {RENEW}; }}; while read -r seconds reply; do renew "$seconds" || exit; echo "$reply"; done'
)


class LeaseStream:
    def __init__(self, process: LocalProcess) -> None:
        self._process = process
        self._renewals = 0
        self._turn = asyncio.Lock()

    @classmethod
    async def open(cls, exec_command: Sequence[str]) -> LeaseStream:
        return cls(await LocalProcess.start([*exec_command, "sh", "-c", _SCRIPT]))

    async def renew(self, seconds: int) -> bool:
        """Whether the pod confirmed the new lease. If not, the stream is broken: close it."""
        async with self._turn:
            # Numbered, because the reply to a renewal that was cancelled may still be on its way.
            self._renewals += 1
            reply, heard = f"renewed-{self._renewals}\n".encode(), b""
            with contextlib.suppress(TimeoutError, TransientError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await self._process.write(b"%d %s" % (seconds, reply))
                    while reply not in heard and (piece := await self._process.read()):
                        heard = heard[-len(reply) :] + piece
            return reply in heard

    async def close(self) -> None:
        await self._process.close()
