"""`%%fabric TARGET`: this one cell runs somewhere else."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import AsyncIterator
from typing import Any

from fabric_kernel.commands import jobs
from fabric_kernel.commands.reports import seconds_since
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.config.target import Target
from fabric_kernel.errors import KernelDiedError, NotFoundError, SandboxError, UsageError
from fabric_kernel.migration.delivery import Moved
from fabric_kernel.migration.variables import ask_for_names, carry
from fabric_kernel.reporter import some_of
from fabric_kernel.sandbox.languages import language_named, script_for
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.shell import as_text
from fabric_kernel.sandbox.startup import check_target
from fabric_kernel.sandbox.tasks import together
from fabric_kernel.supervisor.bursts import WarmSandbox

_TOOLCHAIN_MISSING = 127


async def _burst(call: Call) -> Result:
    started, supervisor = time.monotonic(), call.supervisor
    inputs, outputs = _names(call, "input"), _names(call, "output")
    language = language_named(call.get("language") or "python")
    script = None if language == "python" else script_for(language, call.body)
    if script and (inputs or outputs):
        raise UsageError(
            f"-i and -o carry Python variables, and this cell is {language}. Use a file instead."
        )
    target = await _target(call)
    check_target(call.session, target)
    home = await _home(call, needed=bool(inputs or outputs)) if script is None else None
    if inputs:
        assert home
        await _require(home, inputs, "Define it, or leave its -i out.")
    if supervisor.sandbox:
        await supervisor.sandbox.while_reachable(supervisor.sandbox.sync())
    if call.has("background"):
        code = jobs.code_for_script(script, language) if script else call.body
        data = await _start_job(call, target, home, code, inputs, outputs)
        return Result(data | {"start_seconds": seconds_since(started)}, None)
    async with supervisor.bursts.using(target, python=script is None, new=call.has("new")) as warm:
        data = warm.sandbox.status() | {"warm": warm.cells > 0, "inputs": [], "outputs": [], "bytes_sent": 0}
        warm.cells += 1
        if script:
            await _run_script(call, warm.sandbox, script, language)
        else:
            sent = await _send_inputs(call, home, warm, inputs)
            data |= {"inputs": sent.carried, "not_carried": sent.not_carried, "bytes_sent": sent.bytes_sent}
            watched = [name for name in sent.carried if name not in outputs]
            async with _as_if_at_home(call, home, warm.sandbox, watched):
                has_succeeded = await _run_python(call, warm.sandbox)
            if has_succeeded and outputs:
                assert home
                data["outputs"] = (await _fetch_outputs(call, home, warm.sandbox, outputs)).carried
    return Result(data | {"seconds": seconds_since(started)}, None)


async def _target(call: Call) -> Target:
    if not call.has("target"):
        if call.has("background"):
            return await jobs.current_target(call)
        raise UsageError("TARGET is missing: it is `%%fabric TARGET`. Only --background does without.")
    if call["target"].lower() == "host":
        raise UsageError("%%fabric runs a cell in a sandbox. For this computer, name `subprocess`.")
    return await call.target(call["target"])


async def _start_job(
    call: Call, target: Target, home: Runtime | None, code: str, inputs: list[str], outputs: list[str]
) -> dict[str, Any]:
    data: dict[str, Any] = {"outputs": outputs}

    async def send_inputs(sandbox: LiveSandbox) -> None:
        sent = await _send_inputs(call, home, WarmSandbox(sandbox, cells=1), inputs)
        data.update(inputs=sent.carried, not_carried=sent.not_carried, bytes_sent=sent.bytes_sent)
        if home:
            states = await (await _home_to_change(call, home)).operate(shell_requests.give_random_states)
            await sandbox.operate(shell_requests.set_random_states, states=states)

    return (await jobs.start_job(call, target, code, outputs, send_inputs)).describe() | data


def _names(call: Call, flag: str) -> list[str]:
    names = [name for value in call.values.get(flag, ()) for name in value.replace(",", " ").split()]
    for name in names:
        if not name.isidentifier():
            raise UsageError(f"-{flag[0]} takes a variable's name, and '{name[:80]}' is not one.")
    return list(dict.fromkeys(names))


async def _home(call: Call, *, needed: bool) -> Runtime | None:
    """Where the notebook's variables are. No sandbox is started only to find that it has none."""
    supervisor = call.supervisor
    if await supervisor.started() or supervisor.host or supervisor.absence or needed:
        return await supervisor.ready()
    return None


async def _require(runtime: Runtime, names: list[str], fix: str) -> None:
    found = await ask_for_names(runtime, shell_requests.existing, names=names)
    if missing := [name for name in names if name not in found]:
        raise NotFoundError(f"There is no variable '{missing[0]}' on {runtime.label}. {fix}")


async def _send_inputs(call: Call, home: Runtime | None, warm: WarmSandbox, named: list[str]) -> Moved:
    """Every input is loaded anew, and earlier ones go, so that the cell never meets a stale copy."""
    sandbox, names = warm.sandbox, []
    if home and named:
        names = await ask_for_names(home, shell_requests.needed, code="", also=named)
    elif home:
        # A function that an earlier cell left there may read the notebook's variables too.
        also = (
            await ask_for_names(sandbox, shell_requests.names_read, code=call.body, also=[])
            if warm.cells > 1
            else []
        )
        names = await ask_for_names(home, shell_requests.needed, code=call.body, also=also)
    if stale := sorted(warm.inputs - set(_names(call, "output")).difference(names)):
        await sandbox.operate(shell_requests.forget, names=stale)
    warm.inputs = warm.inputs.difference(stale).union(names)
    if home is None:
        return Moved()
    if not warm.has_catalog and not (
        home.untrusted and sandbox.label == "subprocess" and not call.has("trust")
    ):
        await sandbox.offer(await home.catalog())
        warm.has_catalog = True
    moved = await carry(call.session, names, home, sandbox, trust=call.has("trust"), hold=warm.hold)
    _report(call, moved, f"sent to {sandbox.label}", required=named)
    return moved


@contextlib.asynccontextmanager
async def _as_if_at_home(
    call: Call, home: Runtime | None, sandbox: LiveSandbox, watched: list[str]
) -> AsyncIterator[None]:
    """The cell draws the notebook's random numbers, and the inputs that it changes in place are named."""
    if home is None:
        yield
        return
    states = await home.operate(shell_requests.random_states)
    await together(
        sandbox.operate(shell_requests.set_random_states, states=states),
        sandbox.operate(shell_requests.watch_inputs, names=watched),
    )
    yield
    changed, after = await together(
        sandbox.operate(shell_requests.changed_inputs), sandbox.operate(shell_requests.random_states)
    )
    if drawn := {name: state for name, state in after.items() if states.get(name, state) != state}:
        await (await _home_to_change(call, home)).operate(shell_requests.set_random_states, states=drawn)
    if stale := [name for name in watched if name in changed]:
        call.session.reporter.notice(
            f"The cell changed its copy of {some_of(stale)}, and the notebook's is as it was. "
            f"`-o {','.join(stale)}` brings such changes back."
        )


async def _home_to_change(call: Call, home: Runtime) -> Runtime:
    """From here on the cell is a step that `undo` knows."""
    supervisor = call.supervisor
    if isinstance(home, LiveSandbox):
        home = await supervisor.ready()  # It may have crashed while the cell ran.
    supervisor.code_begins()
    return home


async def _run_python(call: Call, sandbox: LiveSandbox) -> bool:
    if call.execute is None:
        raise UsageError("%%fabric needs a notebook or an IPython shell. `fabric run` runs code from here.")
    try:
        return await call.execute(sandbox, call.body)
    except KernelDiedError as error:
        raise KernelDiedError(
            f"{error} That was on {sandbox.label}: the notebook's variables are safe."
        ) from None


async def _fetch_outputs(call: Call, home: Runtime, sandbox: LiveSandbox, names: list[str]) -> Moved:
    await _require(sandbox, names, "Assign it in the cell, or leave its -o out.")
    await sandbox.sync()  # A variable may stand on a file or a module that the cell has just written.
    home = await _home_to_change(call, home)
    moved = await carry(call.session, names, sandbox, home, trust=call.has("trust"))
    _report(call, moved, f"brought back from {sandbox.label}", required=names)
    return moved


def _report(call: Call, moved: Moved, how: str, required: list[str]) -> None:
    reasons = {
        entry["name"]: f"{entry['name']} ({entry['reason'].rstrip('.')})" for entry in moved.not_carried
    }
    for notice in moved.notices:
        call.session.reporter.notice(notice)
    if failed := [reasons[name] for name in required if name in reasons]:
        raise SandboxError(f"These could not be {how}: {some_of(failed)}. Name other variables.")
    if reasons:
        call.session.reporter.notice(f"These could not be {how}: {some_of(list(reasons.values()))}.")


async def _run_script(call: Call, sandbox: LiveSandbox, script: list[str], language: str) -> None:
    frontend, missing = call.supervisor.frontend, []

    def on_text(stream: str, text: str) -> None:
        if stream == "stderr" and re.fullmatch(r"This sandbox has no .{1,300}\n", text):
            missing.append(text.strip())
        else:
            frontend.write(stream, text)

    frontend.end_progress()
    code = await sandbox.run_command(script, as_text(on_text))
    if code == _TOOLCHAIN_MISSING and missing:
        raise SandboxError(missing[0])
    for line in missing:
        frontend.write("stderr", f"{line}\n")
    if code:
        raise SandboxError(f"The {language} cell exited with code {code}.")


BURST = Command(
    "%%fabric",
    "run this one cell on another target",
    _burst,
    (Argument("target", "target", optional=True),),
    (
        Flag("input", "send this variable; without -i, all that the cell reads", "NAME", aliases=("-i",)),
        Flag("output", "bring this variable back", "NAME", aliases=("-o",)),
        Flag("language", "the cell's language", "bash|javascript|typescript|go|rust", aliases=("-l",)),
        Flag("trust", "let more than plain data come from an isolated sandbox to this computer"),
        Flag("background", "run it as a job, which outlives the notebook", "[NAME]"),
        Flag("new", "replace the warm sandbox with a new one"),
    ),
    takes_options=True,
)
