"""Commands on a machine that has no Python, and so no agent: only `sh` and the provider's `spawn`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence

from fabric_kernel.errors import FabricError, SandboxError, UsageError
from fabric_kernel.providers import Process, run_to_end
from fabric_kernel.providers.processes import LocalProcess
from fabric_kernel.sandbox.lifetime.machine import ManagedMachine
from fabric_kernel.sandbox.shell import OnOutput
from fabric_kernel.sandbox.tasks import cancel, together

_MARK = "FABRIC_COMMAND"
_KILL_SECONDS = 10.0
_NEWLINE = "nl=$(printf '\\nx'); nl=${nl%x}; "
# `read` takes one line and no more, so the rest of stdin is the command's.
_READ_SETTINGS = "IFS= read -r settings || exit 125; "
_KILL_MARKED = f"""for p in /proc/[0-9]*; do
case $(tr '\\0' ' ' <$p/environ) in *{_MARK}=$1*) kill -9 ${{p#/proc/}};; esac; done 2>/dev/null"""


class BareSandbox:
    """Variables travel through stdin, so that no value is on a command line."""

    def __init__(self, machine: ManagedMachine, env: Mapping[str, str], folder: str) -> None:
        self.id = machine.record.id
        self._machine, self._env, self._folder = machine, env, folder

    async def keep(self) -> float | None:
        """As `LiveSandbox.keep`."""
        until = await self._machine.lease_for_keeping()
        self._machine.record.update(kept=True, until=until)
        return until

    async def run_command(
        self,
        argv: Sequence[str],
        on_output: OnOutput,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: AsyncIterator[bytes] | None = None,
    ) -> int:
        """As `shell.run_command`. Stdin is empty unless the provider drives a program that can end it."""
        mark = os.urandom(8).hex()
        process = await self._spawn(f'{_NEWLINE}{_READ_SETTINGS}eval "$settings"; exec "$@"', *argv)
        settings = self._settings(cwd, {**(env or {}), _MARK: mark})
        feeding = asyncio.create_task(_feed(process, settings, stdin))

        async def drain(stream: str, read: Callable[[], Awaitable[bytes]]) -> None:
            while data := await read():
                if writing := on_output(stream, data):
                    await writing

        try:
            await together(drain("stdout", process.read), drain("stderr", process.read_stderr))
            return await process.wait()
        except BaseException:
            with contextlib.suppress(FabricError, TimeoutError):
                async with asyncio.timeout(_KILL_SECONDS):
                    await run_to_end(await self._spawn(_KILL_MARKED, mark))
            raise
        finally:
            await cancel(feeding)
            await process.close()

    async def terminal_command(self, argv: Sequence[str], env: Mapping[str, str]) -> Sequence[str]:
        """A command for this computer's terminal. It can be run once."""
        provider, file = self._machine.provider, f"/tmp/.fabric-{os.urandom(8).hex()}"
        script = f'{_NEWLINE}. {file}; rm {file}; exec "$@"'
        command = provider.terminal_command(self._machine.record.machine, ["sh", "-c", script, "sh", *argv])
        if command is None:
            raise UsageError(
                f"A terminal on {provider.name} needs Python in the image. Choose one that has it."
            )
        process = await self._spawn(f'umask 077; {_READ_SETTINGS}printf "%s\\n" "$settings" >{file}')
        await process.write(f"{self._settings(None, env)}\n".encode(errors="surrogateescape"))
        if (await run_to_end(process)).code:
            raise SandboxError(
                "The sandbox can't write to /tmp, which a terminal needs. Choose another image."
            )
        return command

    def _settings(self, cwd: str | None, env: Mapping[str, str]) -> str:
        # A shell can't hold other names.
        wanted = {name: value for name, value in {**self._env, **env}.items() if name.isascii()}
        steps = [
            f"export {name}={_on_one_line(value)}" for name, value in wanted.items() if name.isidentifier()
        ]
        steps += [f"cd -- {_on_one_line(folder)} || exit 125" for folder in (self._folder, cwd) if folder]
        return "; ".join([*steps, ":"])

    async def _spawn(self, script: str, *arguments: str) -> Process:
        return await self._machine.provider.spawn(
            self._machine.record.machine, ["sh", "-c", script, "sh", *arguments]
        )


def _on_one_line(text: str) -> str:
    return '"$nl"'.join(map(shlex.quote, text.split("\n")))


async def _feed(process: Process, settings: str, stdin: AsyncIterator[bytes] | None) -> None:
    piped = isinstance(process, LocalProcess)
    await process.write(
        f"{settings}{'' if piped else '; exec </dev/null'}\n".encode(errors="surrogateescape")
    )
    if isinstance(process, LocalProcess):
        if stdin:
            async for data in stdin:
                await process.write(data)
        process.close_stdin()
