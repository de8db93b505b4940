"""Tells the current sandbox's agent which step each state is, and brings its autosaves home."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import itertools
import os
import time
from typing import Any

from fabric_kernel.common.requests import chunks as chunks_requests
from fabric_kernel.common.requests.chunks import AutosaveSummary
from fabric_kernel.config.log import explain
from fabric_kernel.errors import FabricError, KernelDiedError, SandboxGoneError
from fabric_kernel.reporter import format_bytes
from fabric_kernel.sandbox.autosaves import Owner, pointer_id
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message, encode
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks, together
from fabric_kernel.supervisor.history import History, Step

_PROBLEMS = {
    "error": "Autosave failed, so `undo` and crash recovery can't go back to here. {detail}",
    "too_large": "Autosave is skipped while the variables take more than `autosave_disk` ({limit}), so "
    "`undo` and crash recovery can't go back to here. Raise it in .fabric, or use `%fabric snapshot`.",
    "thread": "Autosave is skipped while the thread {detail} runs, since this kernel can't be saved without "
    "disturbing it. `%fabric snapshot` saves anyway.",
    "left_out": "Autosave leaves out {detail}, which can't be saved unnoticed in this kernel. "
    "`%fabric snapshot` saves them.",
    "not_kept": "Autosaves can't be kept on the sandbox's machine. {detail}",
    "not_stored": "The autosave could not be stored on this computer. {detail}",
}


class Autosaver:
    def __init__(self, session: HostSession, history: History, tasks: Tasks) -> None:
        self.kernel_id = os.urandom(6).hex()
        self._session, self._history, self._tasks = session, history, tasks
        self._sandbox: LiveSandbox | None = None
        self._following: asyncio.Task[None] | None = None
        # It starts from the time, since an earlier owner of an attached sandbox has counted too.
        self._orders = itertools.count(time.time_ns() // 1000)
        self._saved: dict[str, AutosaveSummary] = {}
        self._stored = 0
        """The serial number of the newest autosave that was dealt with."""
        self._news = asyncio.Event()
        self._next_news = asyncio.Event()
        self._said: set[str] = set()
        self._has_named = self._is_named = False

    @property
    def newest(self) -> tuple[str, int] | None:
        """The step and the serial number of the sandbox's newest autosave."""
        steps = [step.id for step in self._history.steps if step.is_autosaved]
        return (steps[-1], self._saved[steps[-1]]["serial"]) if steps else None

    async def next_after(self, known: tuple[str, int] | None) -> tuple[str, int]:
        """Wait until `newest` is another."""
        while (newest := self.newest) is None or newest == known:
            await self._next_news.wait()
        return newest

    def move_to(self, runtime: Runtime | None) -> None:
        if self._following:
            self._following.cancel()
        for step in self._history.steps:
            step.is_autosaved = False
        self._sandbox = runtime if isinstance(runtime, LiveSandbox) else None
        self._following, self._saved, self._stored, self._is_named = None, {}, 0, False

    def tagged(self, request: Message, step: Step) -> Message:
        """This cell's request, marked so that the agent saves what it leaves as `step`."""
        if not (description := self._introduce(step)):
            return request
        metadata = request._replace(content=request.metadata).read()
        metadata["fabric"] = metadata.get("fabric", {}) | {"step": description}
        return request._replace(metadata=encode(metadata))

    def cell_began(self) -> None:
        """A tagged request was sent, so the agent knows the present step."""
        self._is_named = True

    def may_be_replaced(self) -> None:
        """A command may load variables, after which the agent no longer knows the present step."""
        self._is_named = False

    def name_present(self) -> None:
        """At the end of a turn. A kernel that has been empty from its start has nothing to save."""
        present = self._history.present
        if self._sandbox and not self._is_named and (self._has_named or not present.blank):
            if description := self._introduce(present):
                self._sandbox.autosaves.name_present(description)
            self._is_named = True

    def details(self, runtime: Runtime) -> dict[str, Any]:
        """The manifest's fields that make a snapshot of the present this notebook's newest autosave."""
        cell = self._history.present.cell
        if isinstance(runtime, LiveSandbox):
            return {"kind": "autosave", "note": runtime.autosaves.note(self._owner(runtime), cell)}
        note = {"kernel_id": self.kernel_id, "connection": self._session.connection, "cell": cell}
        return {"kind": "autosave", "note": note}

    async def finish(self, seconds: float) -> None:
        """Bring the present state home, if that takes no longer."""
        if (sandbox := self._sandbox) and self._following:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._store(sandbox, None), seconds)

    def point_to_machine(self, sandbox: LiveSandbox) -> str | None:
        """The sandbox has gone. Returns the id that restores what its machine has, if that may be newer."""
        owner, present = self._owner(sandbox), self._history.present
        if not (owner["kept_as"] and present.sandbox_id == sandbox.id) or present.is_at_home:
            return None
        self._tasks.start(sandbox.autosaves.point_to(owner, present.cell, None), "Noting the last autosave")
        return pointer_id(self.kernel_id)

    def _owner(self, sandbox: LiveSandbox) -> Owner:
        notebook = self._session.notebook
        name = f"{hashlib.sha256(os.fsencode(notebook)).hexdigest()[:16]}-{self.kernel_id}"
        return {
            "notebook": notebook,
            "kernel_id": self.kernel_id,
            "connection": self._session.connection,
            "kept_as": name if sandbox.autosaves.can_stay else None,
        }

    def _introduce(self, step: Step) -> chunks_requests.Step | None:
        sandbox, settings = self._sandbox, self._session.settings
        if not (sandbox and settings.autosave):
            return None
        owner = self._owner(sandbox)
        if not self._following:
            self._following = self._tasks.start(self._follow(sandbox), "Autosave")
            try:
                sandbox.autosaves.claim(owner)
            except OSError as error:
                self._say_once("not_stored", f"{error.strerror}.")
        step.sandbox_id, self._has_named = sandbox.id, True
        return {
            "id": step.id,
            "cell": step.cell,
            "order": next(self._orders),
            "disk_limit": settings.autosave_disk,
            "keep_as": owner["kept_as"],
        }

    async def _follow(self, sandbox: LiveSandbox) -> None:
        try:
            await together(self._listen(sandbox), self._store_news(sandbox))
        except FabricError:
            if sandbox.is_connected and sandbox.phase.is_in_use:  # Otherwise the next cell tells of it.
                raise

    async def _listen(self, sandbox: LiveSandbox) -> None:
        async for news in sandbox.autosaves.news():
            self._saved = news["saved"]
            for step in self._history.steps:
                step.is_autosaved = step.id in self._saved
            for topic, detail in news["problems"].items():
                self._say_once(topic, detail[:500])
            self._news.set()
            self._next_news.set()
            self._next_news = asyncio.Event()

    async def _store_news(self, sandbox: LiveSandbox) -> None:
        """The newest comes home. Where that costs little, so does the one before, for `undo` after a move."""
        while self._sandbox is sandbox and await self._news.wait():
            self._news.clear()
            saved = [step for step in self._history.steps if step.is_autosaved]
            for step in saved[-2 if sandbox.is_local else -1 :]:
                summary = self._saved.get(step.id)
                # One that a later step has overtaken would pass for the newest.
                if summary and summary["serial"] > self._stored:
                    await self._store(sandbox, step.id)

    async def _store(self, sandbox: LiveSandbox, step_id: str | None) -> None:
        autosaves, owner, limit = (
            sandbox.autosaves,
            self._owner(sandbox),
            self._session.settings.autosave_home,
        )
        try:
            if not (autosave := await autosaves.of_step(step_id)):
                return
            saved, self._stored = autosave["saved"], autosave["serial"]
            try:
                with self._session.reporter.quietly():
                    if sandbox.is_local or saved["bytes"] <= limit:
                        snapshot = await autosaves.bring_home(owner, autosave)
                        for step in self._history.steps:
                            if step.id == autosave["step"]:
                                step.snapshot_id = snapshot
                    elif autosaves.can_stay:
                        await autosaves.point_to(owner, autosave["cell"], saved)
                    else:
                        self._say_stays(saved["bytes"])
                await autosaves.prune(owner)
            finally:
                await sandbox.release(saved)
        except (KernelDiedError, SandboxGoneError):
            return  # The next cell tells of it.
        except Exception as error:  # Whatever it was, the next autosave may be stored.
            if sandbox.phase.is_in_use:
                self._say_once("not_stored", str(explain(error)))

    def _say_stays(self, size: int) -> None:
        if "stays" not in self._said:
            self._said.add("stays")
            self._session.reporter.notice(
                f"Autosaves now stay in the sandbox until it ends: at {format_bytes(size)} they are over "
                f"`autosave_home` ({format_bytes(self._session.settings.autosave_home)}). If the provider "
                "loses the machine, they are lost. `%fabric snapshot` brings the state home."
            )

    def _say_once(self, topic: str, detail: str) -> None:
        if topic in _PROBLEMS and topic not in self._said:
            self._said.add(topic)
            limit = format_bytes(self._session.settings.autosave_disk)
            self._session.reporter.notice(_PROBLEMS[topic].format(detail=detail, limit=limit))
