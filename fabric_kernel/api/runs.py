"""Runs a command or a piece of Python in a sandbox, and collects what it gives."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from fabric_kernel.api.results import Execution, ExecutionError, Result
from fabric_kernel.config.options import make_target, options_from_python
from fabric_kernel.errors import SandboxTimeoutError
from fabric_kernel.sandbox.environment import environment_for
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message, encode, execute_request
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.sandbox.shell import KeptOutput, as_text

OnText = Callable[[str], object]
OnResult = Callable[[Result], object]

_PIECE = 1 << 20


class Collector:
    def __init__(self, on_stdout: OnText | None, on_stderr: OnText | None, on_result: OnResult | None = None):
        self._callbacks, self._on_result = {"stdout": on_stdout, "stderr": on_stderr}, on_result
        self._output = KeptOutput()
        self._displays: dict[str, Result] = {}
        self._execution = Execution()

    def text(self, stream: str, text: str) -> None:
        self._output.add(stream, text)
        if callback := self._callbacks[stream]:
            callback(text)

    def message(self, message: Message) -> None:
        match message.kind, message.read():
            case "stream", {"name": "stdout" | "stderr" as stream, "text": str() as text}:
                self.text(stream, text)
            case "error", content:
                self._execution.error = ExecutionError.from_content(content)
            case "update_display_data", {"data": dict() as data, "transient": {"display_id": str() as name}}:
                if name in self._displays:
                    self._displays[name].data = data
            case "display_data" | "execute_result", {"data": dict() as data} as content:
                self._add(Result(data, message.kind == "execute_result"), content, len(message.content))

    def so_far(self) -> Execution:
        stdout, stderr = self._output.texts().values()
        results, error = list(self._execution.results), self._execution.error
        return Execution(0, stdout, stderr, self._output.truncated, results, error)

    def finish(self, exit_code: int) -> Execution:
        return dataclasses.replace(self.so_far(), exit_code=exit_code)

    def attach_to(self, error: SandboxTimeoutError) -> SandboxTimeoutError:
        output = self.so_far()
        error.stdout, error.stderr, error.results = output.stdout, output.stderr, output.results
        return error

    def _add(self, result: Result, content: dict[str, Any], size: int) -> None:
        if self._output.make_room(size):
            self._execution.results.append(result)
            match content:
                case {"transient": {"display_id": str() as name}}:
                    self._displays[name] = result
        if self._on_result:
            self._on_result(result)


async def run_program(
    sandbox: LiveSandbox,
    argv: Sequence[str],
    collector: Collector,
    timeout: float | None,
    cwd: str | None = None,
    env: Mapping[str, str | None] | None = None,
    stdin: bytes | str | None = None,
) -> Execution:
    wanted = make_target("local", options_from_python(env=env), sandbox.session.folder)
    variables, _ = environment_for(sandbox.session, wanted)
    try:
        async with asyncio.timeout(timeout) as limit:
            on_output, feed = as_text(collector.text), _pieces(stdin or b"")
            return collector.finish(
                await sandbox.run_command(argv, on_output, cwd=cwd, env=variables, stdin=feed)
            )
    except TimeoutError:
        if not limit.expired():
            raise
        message = (
            f"The command timed out after {timeout:g} s, and was killed with all that it started. "
            "Give it a longer timeout, or use `start` to leave it running."
        )
        raise collector.attach_to(SandboxTimeoutError(message)) from None


async def _pieces(content: bytes | str) -> AsyncIterator[bytes]:
    data = content.encode() if isinstance(content, str) else bytes(content)
    for start in range(0, len(data), _PIECE):
        yield data[start : start + _PIECE]


async def run_python(
    sandbox: LiveSandbox, code: str, collector: Collector, timeout: float | None
) -> Execution:
    """The caller sees to it that no other code of its own is running."""
    loop, kernel = asyncio.get_running_loop(), sandbox.kernels_started
    callback_errors: list[Exception] = []
    is_over = False

    def on_start() -> None:
        limit.reschedule(None if timeout is None else loop.time() + timeout)

    def on_output(message: Message) -> None:
        if is_over or callback_errors:
            return
        try:
            collector.message(message)
        except Exception as error:
            callback_errors.append(error)
            if not limit.expired():
                limit.reschedule(loop.time())

    request = execute_request(code, store_history=True)
    request = request._replace(metadata=encode({"fabric": {"charts": True}}))
    try:
        async with asyncio.timeout(None) as limit:
            reply = await sandbox.run_cell(request, on_output, on_start=on_start, stop_if_cancelled=True)
    except TimeoutError:
        if not limit.expired():
            raise
    finally:
        is_over = True
    if callback_errors:
        raise callback_errors[0]
    if limit.expired():
        has_variables = sandbox.kernels_started == kernel and sandbox.phase is not Phase.CRASHED
        outcome = "was interrupted" if has_variables else "ignored an interrupt, so its variables are lost"
        message = f"The code timed out after {timeout:g} s and {outcome}. Give it longer."
        raise collector.attach_to(SandboxTimeoutError(message))
    content = reply.read()
    execution = collector.finish(int(content.get("status") != "ok"))
    if execution.exit_code and not execution.error:
        execution.error = ExecutionError.from_content(content)
    if _is_exiting(content):  # The kernel would end a moment later, in the middle of another call.
        await sandbox.exit_kernel()
        sandbox.session.reporter.notice(
            "The code called exit(), so the next call has the files but no variables."
        )
    return execution


def _is_exiting(reply: dict[str, Any]) -> bool:
    payloads = reply.get("payload")
    return isinstance(payloads, list) and {"source": "ask_exit", "keepkernel": False} in payloads
