"""The `job` service: records one cell, saves its results, and then ends the sandbox's processes."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import time
import types
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent.files.project_folder import identify
from fabric_kernel.agent.files.removal_log import RemovalLog
from fabric_kernel.agent.job.journal import Journal
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.requests import job as job_requests
from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.requests.job import End, Order, Parking, Results
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

_SHOWN = {"stream", "display_data", "update_display_data", "execute_result", "clear_output", "error"}
_PIN = "job"
_LONGEST_LEAD = 120.0
_YEAR = 365 * 24 * 3600.0
# How long a finished job's agent waits for a host: one that has hung up, and one that is only silent.
_AFTER_HANG_UP, _AFTER_SILENCE = 3.0, 30.0
_PARKING_SECONDS = 3600
_PAGE = 2000
_NOBODY: Any = types.SimpleNamespace(send_nowait=lambda line: None)
_LOST: End = {"status": "lost", "reason": "Its processes were killed.", "seconds": 0.0, "results": None}


class Service:
    """An agent that was started again finds in the journal what the first one left."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._kernel = agent, agent.service("kernel")
        self._journal = Journal(agent.layout.private)
        self._cell = ""
        self._order: Order
        self._arrived = asyncio.Event()
        self._outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Why the cell failed, or "", once all its output has come."""
        self._reply: dict[str, Any] | None = None
        self._is_idle = False
        self._stopped_as: tuple[Any, str] | None = None
        self._end: End | None = None
        self._task: asyncio.Task[None] | None = None
        self._unparking: asyncio.Future[Any] | None = None

    @job_requests.expect.handler
    async def expect(self, channel: Channel, order: Order) -> None:
        self._journal.begin()
        self._cell, self._order, self._kernel.recorder = order["cell"], order, self
        await channel.send_json(os.getpid())
        await self._arrived.wait()

    @job_requests.read.handler
    async def read(self, channel: Channel, offset: int, follow: bool) -> End | None:
        if self._task is None:
            self._take_up()
        while True:
            self._journal.grown.clear()
            end = self._end
            if piece := self._journal.read(offset):
                offset += len(piece)
                await channel.send(piece)
                if follow or end or len(piece) >= 1 << 16:  # A job that prints on must not hold a look up.
                    continue
            if end or not follow:
                return end
            await self._journal.grown.wait()

    @job_requests.unpark.handler
    async def unpark(self, channel: Channel, folder: str) -> str | None:
        from fabric_kernel.agent.job.parking import unpark

        # It runs on if this host leaves, and the next one gets its result.
        if self._unparking is None or (self._unparking.done() and self._unparking.exception()):
            self._unparking = asyncio.ensure_future(asyncio.to_thread(unpark, self._agent.layout, folder))
        if (stamps := await asyncio.shield(self._unparking)) is None:
            return None
        for start in range(0, len(stamps), _PAGE):
            await channel.send_json(stamps[start : start + _PAGE])
        return identify(self._agent.layout)

    @job_requests.cancel.handler
    async def cancel(self, channel: Channel, grace: float) -> None:
        self._stop("cancelled", "It was cancelled.", grace)

    def sent(self, cell: str) -> None:
        if cell == self._cell and self._task is None:
            self._task = asyncio.ensure_future(self._run(self._order))
            self._arrived.set()

    def received(self, parts: list[bytes]) -> bool:
        """Returns whether the message is one of the job's outputs, which no host gets directly."""
        kind = json.loads(parts[1]).get("msg_type")
        if parts[0] == b"iopub" and kind in _SHOWN:
            self._journal.add(kind, parts[4])
            return True
        if json.loads(parts[2]).get("msg_id") == self._cell:
            if kind == "execute_reply":
                self._reply = json.loads(bytes(parts[4]))
            self._is_idle = self._is_idle or kind == "status"
            if self._reply and self._is_idle and not self._outcome.done():
                error = f"{self._reply.get('ename')}: {self._reply.get('evalue')}".removesuffix(": ")
                self._outcome.set_result("" if self._reply.get("status") == "ok" else error[:1000])
        return str(kind).startswith("comm_")

    def died(self, how: str) -> None:
        if not self._outcome.done():
            self._outcome.set_result(f"The kernel {how}.")

    def _take_up(self) -> None:
        self._end = self._journal.read_end() or _LOST
        if results := self._end["results"]:
            self._agent.service("chunks").pin(_PIN, results["saved"]["chunks"])
        self._task = asyncio.ensure_future(self._leave())

    async def _run(self, order: Order) -> None:
        began, seconds = time.time(), order["seconds"]
        # The job minds its own limit, and must not count as abandoned while no host comes.
        await self._agent.service("agent").end_after(_NOBODY, _YEAR)
        if seconds is not None:
            lead = min(_LONGEST_LEAD, seconds / 4)
            reason = "It was interrupted ahead of its time limit."
            asyncio.get_running_loop().call_later(seconds - lead, self._stop, "failed", reason, lead / 2)
        failure = await self._outcome
        results, problem = await self._save(order)
        await self._kernel.shut_down(_NOBODY)
        if self._agent.layout.temporary_disk and not self._agent.layout.local:
            RemovalLog(self._agent.layout).vouch_for_all()  # A later agent will not have seen the cell.
        status: Any = "failed" if failure or problem else "done"
        status, reason = self._stopped_as or (status, failure or problem)
        end: End = {"status": status, "reason": reason, "seconds": time.time() - began, "results": results}
        with contextlib.suppress(OSError):  # On a full disk the end lasts as long as this process.
            try:
                self._journal.write_end(end)
            finally:
                self._end = end
                self._journal.grown.set()
            if order["parking"]:
                await self._park(order["parking"], seconds and began + seconds)
            if not (order["is_launched"] and self._agent.layout.temporary_disk):
                await self._leave()

    def _stop(self, status: str, reason: str, grace: float) -> None:
        if self._outcome.done():
            return
        if self._stopped_as is None:  # A second interrupt would cut the checkpoint short.
            self._stopped_as = status, reason
            self._kernel.interrupt_cells([self._cell])
        asyncio.get_running_loop().call_later(grace, self._kill, grace)

    def _kill(self, grace: float) -> None:
        if self._stopped_as and not self._outcome.done():
            status, reason = self._stopped_as
            self._stopped_as = status, f"{reason} It still ran {grace:.0f} s later, and was killed."
            self._kernel.kill()

    async def _save(self, order: Order) -> tuple[Results | None, str]:
        """Those of the outputs that exist, however the cell ended, and a sentence on any that is lacking."""
        wanted, operate = order["outputs"], self._kernel.operate
        if not wanted:
            return None, ""
        try:
            names = await operate(_NOBODY, shell_requests.existing.name, {"names": wanted})
            saved = await self._agent.service("chunks").save(_NOBODY, _PIN, names)
            packages = await self._agent.service("packages").in_use(
                _NOBODY, sorted({module.partition(".")[0] for module in saved["modules"]})
            )
            plain = saved["carried"] if order["plain"] else []
            parcels = await operate(_NOBODY, shell_requests.pack.name, {"names": plain}) if plain else {}
        except (AgentError, OSError) as error:
            return None, f"Its variables could not be saved. {error}"
        lacking = {name: "the cell did not assign it" for name in wanted if name not in names}
        lacking |= {each["name"]: each["reason"].rstrip(".") for each in saved["not_carried"]}
        listed = ", ".join(f"{name} ({why})" for name, why in lacking.items())
        results: Results = {"saved": saved, "packages": packages, "parcels": parcels}
        return results, listed and f"These could not be saved: {listed}."

    async def _park(self, parking: Parking, limit: float | None) -> None:
        """End the machine too, once all is on the volume. If that fails, it stays to its limit."""
        from fabric_kernel.agent.job.parking import park, set_lease

        while True:
            await self._until_alone()
            if limit and limit < time.time() + _PARKING_SECONDS:
                set_lease(parking, _PARKING_SECONDS)
            if not await asyncio.to_thread(park, self._agent.layout, parking["folder"]):
                return
            if self._is_alone():
                return set_lease(parking, -1)

    async def _leave(self) -> None:
        """End all processes unless a host is collecting. The files stay, for the agent that a host starts."""
        await self._until_alone()
        await self._agent.service("agent").end_after(_NOBODY, 0)

    async def _until_alone(self) -> None:
        while not self._is_alone():
            await asyncio.sleep(0.5)

    def _is_alone(self) -> bool:
        return self._agent.silence() >= (_AFTER_SILENCE if self._agent.has_host else _AFTER_HANG_UP)
