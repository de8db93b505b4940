"""`create`, `exec`, `run`, `shell`, `detach` and `stop`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from fabric_kernel.cli import machines
from fabric_kernel.cli.charts import Figures
from fabric_kernel.cli.console import Console, read_text
from fabric_kernel.cli.pipes import in_terminal, through_pipes
from fabric_kernel.commands import lifetimes
from fabric_kernel.commands.cards import Card
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.config.images import resolve_image, takes_oci_images
from fabric_kernel.config.options import make_target, split_target
from fabric_kernel.config.quantities import parse_duration, quoted
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, NotFoundError, UnavailableError, UsageError
from fabric_kernel.reporter import format_duration
from fabric_kernel.sandbox.command_sandbox import (
    CommandSandbox,
    detach_recorded,
    new_sandbox,
    recorded_sandbox,
)
from fabric_kernel.sandbox.environment import environment_for
from fabric_kernel.sandbox.languages import MAX_SOURCE_BYTES, language_named, script_for
from fabric_kernel.sandbox.lifetime.inventory import describe_record
from fabric_kernel.sandbox.lifetime.record import Record, find_record
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.shell import in_shell
from fabric_kernel.sandbox.targets import settle

_SHELL_IMAGE = "ubuntu"
_BEST_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]

_ID = Flag("id", "the sandbox, by id or name; by default this workspace's newest", "ID")
_PROVIDER = Flag("provider", "the target", "TARGET", aliases=("-p",))
_OF_PROVIDER = _PROVIDER._replace(help="choose among this provider's sandboxes")
_HOW_TO_RUN = (
    _ID,
    _OF_PROVIDER,
    Flag("new", "use a new sandbox and remove it afterwards, as any target option but --env does"),
    Flag("cwd", "the folder in the sandbox to run in", "FOLDER"),
    Flag("timeout", "kill it after this long, and exit with 124", "DURATION"),
    Flag("no-stdin", "leave this process's input unread", aliases=("-n",)),
)


def _required_record(call: Call) -> Record:
    if record := machines.chosen_record(call):
        return record
    which = f" on {split_target(call['provider'])[0]}" if call.has("provider") else ""
    raise NotFoundError(f"This workspace has no sandbox{which}. `fabric create` starts one.")


async def _create(call: Call) -> Result:
    async with new_sandbox(call.session, await machines.chosen_target(call)) as sandbox:
        until = await sandbox.keep()
    record = find_record(sandbox.id)
    seconds = until and (record.target.ttl or until - call.session.clock.now())
    limit = f"for {format_duration(seconds)} (--ttl sets that), or " if seconds else ""
    call.session.reporter.notice(f"It runs on {record.target.label} {limit}until `fabric stop {record.id}`.")
    return Result(describe_record(record) | {"sandbox_id": record.id}, Card(record.id))


@contextlib.asynccontextmanager
async def _chosen_sandbox(
    call: Call, new_target: Callable[[Call], Awaitable[Target]] | None
) -> AsyncIterator[tuple[CommandSandbox, dict[str, str]]]:
    """The sandbox, and the variables that `--env` adds to those it has."""
    session, console = call.session, call.supervisor.frontend
    assert isinstance(console, Console)
    async with contextlib.AsyncExitStack() as stack:
        env: dict[str, str] = {}
        if new_target is None:
            env, _ = environment_for(session, make_target("local", call.options, session.folder))
            sandbox = await stack.enter_async_context(recorded_sandbox(session, _required_record(call)))
        elif call.has("id"):
            raise UsageError("--id names a sandbox that exists, which takes no target option but --env.")
        else:
            sandbox = await stack.enter_async_context(new_sandbox(session, await new_target(call)))
        console.give_up_screen()
        yield sandbox, env


def _wants_new(call: Call) -> bool:
    return call.has("new") or any(name != "env" for name, _ in call.options)


async def _execute(call: Call, argv: Sequence[str], *, with_charts: bool = False) -> Result:
    timeout = parse_duration(call["timeout"]) if call.has("timeout") else None
    async with _chosen_sandbox(call, machines.chosen_target if _wants_new(call) else None) as (sandbox, env):
        figures = Figures(sandbox) if with_charts and isinstance(sandbox, LiveSandbox) else None
        data = await through_pipes(
            sandbox,
            argv,
            cwd=call.get("cwd"),
            env=await figures.environment(env) if figures else env,
            timeout=timeout,
            collect=call.has("json"),
            with_stdin=not call.has("no-stdin"),
        )
        if figures:
            data |= await figures.take()
    if data["timed_out"]:
        call.session.reporter.notice(
            f"fabric: The command timed out after {timeout:g} s, and was killed. Give it a longer --timeout."
        )
    return Result(data, None)


async def _exec(call: Call) -> Result:
    return await _execute(call, in_shell(call["command"]))


async def _run(call: Call) -> Result:
    language, code = language_named(call.get("language") or "python"), call.get("code")
    if code is None and os.isatty(0):
        raise UsageError("CODE is missing. Give it as an argument, or pipe it in.")
    if code and language not in ("sh", "bash") and "." in code and os.path.isfile(code):
        raise UsageError(f"CODE is source, and {code} is a file. Pipe it in: < {shlex.quote(code)}")
    if code is None or code == "-":
        code = await read_text(MAX_SOURCE_BYTES)
    with_charts = language == "python" and call.has("json")
    data, _ = await _execute(call, script_for(language, code), with_charts=with_charts)
    return Result({"results": [], "charts": []} | data, None)


async def _shell_target(call: Call) -> Target:
    """Ubuntu, where there are images and nothing names another."""
    session = call.session
    if call.has("provider"):
        name, flags = split_target(call["provider"])
        target = session.project().resolve(name, [*flags, *call.options])
    else:
        project = session.project()
        target = project.starting_target(call.options) or project.resolve("local", call.options)
    if target.image is None and takes_oci_images(target.provider) and not target.pod:
        try:
            return await settle(dataclasses.replace(target, image=resolve_image(_SHELL_IMAGE)), session.root)
        except UnavailableError:
            target = await settle(target, session.root)
            session.reporter.notice(
                f"No container engine works, so this is {target.label}, not {_SHELL_IMAGE}."
            )
    return await settle(target, session.root)


async def _shell(call: Call) -> Result:
    is_new = _wants_new(call) or not call.has("id")
    async with _chosen_sandbox(call, _shell_target if is_new else None) as (sandbox, env):
        if os.isatty(0) and sys.platform != "win32" and not call.has("json"):
            return Result({"exit_code": await in_terminal(sandbox, _BEST_SHELL, env)}, None)
        data = await through_pipes(
            sandbox, _BEST_SHELL, cwd=None, env=env, timeout=None, collect=call.has("json"), with_stdin=True
        )
    return Result(data, None)


async def _detach(call: Call) -> Result:
    if (call.get("duration") or "")[:1].isalpha():
        raise UsageError(
            f"{quoted(call['duration'])} is not a duration like 8h. To name a sandbox, use --id."
        )
    record = _required_record(call)
    seconds = lifetimes.time_to_keep(record.target, call.get("duration") or call.get("for"))
    await detach_recorded(call.session, record, seconds)
    return lifetimes.detached(record)


async def _stop(call: Call) -> Result:
    if call.has("all") and call.has("id"):
        raise UsageError("Give an id or --all, not both.")
    records = machines.in_this_workspace(call) if call.has("all") else [machines.chosen_record(call)]
    results, failures = [], []
    for record in filter(None, records):
        try:
            results.append(await lifetimes.stop_other(call, record))
        except FabricError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    if len(results) == 1:
        return results[0]
    cards = [result.card.text() for result in results if result.card]
    title = "\n".join(cards) or "This workspace has no sandbox to stop"
    data = {key: [name for each in results for name in each.data[key]] for key in ("stopped", "stopping")}
    return Result(data, Card(title))


COMMANDS = (
    Command(
        "create",
        "start a sandbox, print its id and leave it running",
        _create,
        (Argument("target", optional=True),),
        (_PROVIDER,),
        takes_options=True,
    ),
    Command(
        "exec",
        "run a shell command in a sandbox, and exit with its code",
        _exec,
        (Argument("command", "shell"),),
        _HOW_TO_RUN,
        takes_options=True,
    ),
    Command(
        "run",
        "run a program's source in a sandbox, and exit with its code",
        _run,
        (Argument("code", optional=True),),
        (
            Flag("language", "python, sh, bash, javascript, typescript, go or rust", "L", aliases=("-l",)),
            *_HOW_TO_RUN,
        ),
        takes_options=True,
    ),
    Command(
        "shell",
        "a terminal in a new sandbox, which is removed at exit",
        _shell,
        flags=(_ID._replace(help="enter this sandbox instead, and leave it running"), _PROVIDER),
        takes_options=True,
    ),
    dataclasses.replace(
        lifetimes.DETACH,
        summary="leave a sandbox running on its own, even in the middle of a cell",
        run=_detach,
        flags=(_ID, _OF_PROVIDER, *lifetimes.DETACH.flags),
    ),
    dataclasses.replace(
        lifetimes.STOP,
        summary="end a sandbox",
        run=_stop,
        flags=(_ID, _OF_PROVIDER, Flag("all", "every sandbox of this workspace"), *lifetimes.STOP.flags),
    ),
)
