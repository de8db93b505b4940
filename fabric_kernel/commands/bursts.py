"""`%%fabric TARGET`: this one cell runs somewhere else."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING

from fabric_kernel.commands.reports import seconds_since
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.errors import KernelDiedError, NotFoundError, SandboxError, UsageError
from fabric_kernel.reporting import some_of
from fabric_kernel.sandbox.box import Box
from fabric_kernel.sandbox.carrying import ask_for_names, carry
from fabric_kernel.sandbox.languages import language_named, script_for
from fabric_kernel.sandbox.place import Place
from fabric_kernel.sandbox.shell import as_text, run_command
from fabric_kernel.sandbox.starting import check_target
from fabric_kernel.sandbox.transfer import Moved
from fabric_kernel.supervisor.history import Step

if TYPE_CHECKING:
    from fabric_kernel.supervisor.bursts import Warm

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
    if call["target"].lower() == "host":
        raise UsageError("%%fabric runs a cell in a sandbox. For this computer, name `subprocess`.")
    target = await call.target(call["target"])
    check_target(call.site, target)
    home = await _home(call, needed=bool(inputs or outputs)) if script is None else None
    if inputs:
        assert home
        await _require(home, inputs, "Define it, or leave its -i out.")
    if supervisor.box:
        await supervisor.box.while_reachable(supervisor.box.level())
    async with supervisor.bursts.using(target, python=script is None, new=call.has("new")) as warm:
        data = warm.box.status() | {"warm": warm.cells > 0, "inputs": [], "outputs": [], "bytes_sent": 0}
        warm.cells += 1
        if script:
            await _run_script(call, warm.box, script, language)
        else:
            sent = await _send_inputs(call, home, warm, inputs)
            data |= {"inputs": sent.carried, "not_carried": sent.not_carried, "bytes_sent": sent.bytes_sent}
            if await _run_python(call, warm.box) and outputs:
                assert home
                data["outputs"] = (await _fetch_outputs(call, home, warm.box, outputs)).carried
    return Result(data | {"seconds": seconds_since(started)}, None)


def _names(call: Call, flag: str) -> list[str]:
    names = [name for value in call.values.get(flag, ()) for name in value.replace(",", " ").split()]
    for name in names:
        if not name.isidentifier():
            raise UsageError(f"-{flag[0]} takes a variable's name, and '{name[:80]}' is not one.")
    return list(dict.fromkeys(names))


async def _home(call: Call, *, needed: bool) -> Place | None:
    """Where the notebook's variables are. No sandbox is started only to find that it has none."""
    supervisor = call.supervisor
    if await supervisor.started() or supervisor.host or supervisor.absence or needed:
        return await supervisor.ready()
    return None


async def _require(place: Place, names: list[str], fix: str) -> None:
    found = await ask_for_names(place, "existing", names=names)
    if missing := [name for name in names if name not in found]:
        raise NotFoundError(f"There is no variable '{missing[0]}' on {place.label}. {fix}")


async def _send_inputs(call: Call, home: Place | None, warm: Warm, named: list[str]) -> Moved:
    """Every input is loaded anew, and earlier ones go, so that the cell never meets a stale copy."""
    box, names = warm.box, []
    if home and named:
        names = await ask_for_names(home, "needed", code="", also=named)
    elif home:
        # A function that an earlier cell left there may read the notebook's variables too.
        also = await ask_for_names(box, "names_read", code=call.body, also=[]) if warm.cells > 1 else []
        names = await ask_for_names(home, "needed", code=call.body, also=also)
    if stale := sorted(warm.inputs - set(_names(call, "output")).difference(names)):
        await box.operate("kernel.reads:forget", names=stale)
    warm.inputs = warm.inputs.difference(stale).union(names)
    if home is None:
        return Moved()
    if not warm.has_catalog and not (home.untrusted and box.label == "subprocess" and not call.has("trust")):
        await box.offer(await home.catalog())
        warm.has_catalog = True
    moved = await carry(call.site, names, home, box, trust=call.has("trust"), hold=warm.hold)
    _report(call, moved, f"sent to {box.label}", required=named)
    return moved


async def _run_python(call: Call, box: Box) -> bool:
    if call.execute is None:
        raise UsageError("%%fabric needs a notebook or an IPython shell. `fabric run` runs code from here.")
    try:
        return await call.execute(box, call.body)
    except KernelDiedError as error:
        raise KernelDiedError(
            f"{error} That was on {box.label}: the notebook's variables are safe."
        ) from None


async def _fetch_outputs(call: Call, home: Place, box: Box, names: list[str]) -> Moved:
    supervisor = call.supervisor
    await _require(box, names, "Assign it in the cell, or leave its -o out.")
    await box.level()  # A variable may stand on a file or a module that the cell has just written.
    if isinstance(home, Box):
        home = await supervisor.ready()  # It may have crashed while the cell ran.
        supervisor.code_begins()
    else:
        supervisor.history.push(Step(supervisor.cell))
    moved = await carry(call.site, names, box, home, trust=call.has("trust"))
    _report(call, moved, f"brought back from {box.label}", required=names)
    return moved


def _report(call: Call, moved: Moved, how: str, required: list[str]) -> None:
    reasons = {
        entry["name"]: f"{entry['name']} ({entry['reason'].rstrip('.')})" for entry in moved.not_carried
    }
    for notice in moved.notices:
        call.site.reporter.notice(notice)
    if failed := [reasons[name] for name in required if name in reasons]:
        raise SandboxError(f"These could not be {how}: {some_of(failed)}. Name other variables.")
    if reasons:
        call.site.reporter.notice(f"These could not be {how}: {some_of(list(reasons.values()))}.")


async def _run_script(call: Call, box: Box, script: list[str], language: str) -> None:
    frontend, missing = call.supervisor.frontend, []

    def on_text(stream: str, text: str) -> None:
        if stream == "stderr" and re.fullmatch(r"This sandbox has no .{1,300}\n", text):
            missing.append(text.strip())
        else:
            frontend.write(stream, text)

    frontend.end_progress()
    code = await run_command(box.link, script, as_text(on_text))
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
    (Argument("target", "target"),),
    (
        Flag("input", "send this variable; without -i, all that the cell reads", "NAME", aliases=("-i",)),
        Flag("output", "bring this variable back", "NAME", aliases=("-o",)),
        Flag("language", "the cell's language", "bash|javascript|typescript|go|rust", aliases=("-l",)),
        Flag("trust", "let more than plain data come from an isolated sandbox to this computer"),
        Flag("new", "replace the warm sandbox with a new one"),
    ),
    takes_options=True,
)
