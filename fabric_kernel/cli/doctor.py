"""`doctor`: what works here, and the fix for what does not."""

from __future__ import annotations

import asyncio
import contextlib
import os
import platform
import sys
from pathlib import Path

from fabric_kernel import __version__
from fabric_kernel.cli import kernelspecs, machines
from fabric_kernel.cli.trial import Trial
from fabric_kernel.commands.cards import Card, Table
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.config.home import fabric_home, home_folder
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, UsageError
from fabric_kernel.providers.registry import provider_names
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.targets import ENGINES, open_provider, why_unusable


async def provider_problems(names: list[str], root: Path) -> dict[str, str | None]:
    """Engines on this computer are asked whether they run. No service is called."""

    async def problem(name: str) -> str | None:
        return (
            why_unusable(name, root) or await open_provider(Target(name), root, Reporter()).engine_problem()
        )

    return dict(zip(names, await asyncio.gather(*map(problem, names)), strict=True))


def _check_home() -> None:
    with contextlib.suppress(OSError):
        if os.access(home_folder(), os.W_OK):
            return
    raise FabricError(f"Fabric can't write to {fabric_home()}. Set FABRIC_HOME to a folder of yours.")


async def _start_problem(session: HostSession, problems: dict[str, str | None]) -> tuple[str, str | None]:
    """Where a kernel would start here, and why it could not."""
    try:
        target = await session.starting_target()
        startup.check_target(session, target)
    except FabricError as error:
        return "", str(error)
    problem = problems.get(target.provider) if target.provider in ENGINES else None
    return f"a kernel starts on {target.label}", problem


def _title() -> str:
    return f"Fabric {__version__} on Python {platform.python_version()}"


async def _try_target(call: Call) -> Result:
    trial = Trial(call.session, call.options)
    await trial.run(machines.chosen_target(call), agreed=call.has("yes"))
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    data = {
        "ok": all(each.ok for each in trial.checks),
        "version": __version__,
        "host": f"Python {platform.python_version()}, {system}",
        "checks": [each._asdict() for each in trial.checks],
    }
    rows = [(each.check, "ok" if each.ok else "no", each.detail) for each in trial.checks]
    return Result(data, Card(f"{_title()}, {system}", [Table(None, rows)]))


async def _doctor(call: Call) -> Result:
    _check_home()
    if call.has("target"):
        return await _try_target(call)
    if call.options:
        raise UsageError("Options belong to a target. Name one, as in `fabric doctor docker --image python`.")
    session = call.session
    session.reporter.progress("Checking the providers")
    checks: dict[str, tuple[str, str | None]] = {"home": (str(fabric_home()), None)}
    problems = await provider_problems(provider_names(), session.root)
    no_engine = all(problems.get(name, True) for name in ("bubblewrap", *ENGINES))
    problems["local"] = "No engine works. `fabric setup` helps to get one." if no_engine else None
    checks["workspace"] = await _start_problem(session, problems)
    checks["kernelspec"] = "installed", kernelspecs.problem()
    ordered = sorted(problems, key=lambda name: (bool(problems[name]), name))
    data = {
        "ok": checks["workspace"][1] is None,
        "version": __version__,
        "python": sys.executable,
        "checks": [
            {"check": name, "ok": not why, "detail": why or fact, "name": name, "reason": why}
            for name, (fact, why) in checks.items()
        ],
        "providers": [
            {"name": name, "usable": not problems[name], "reason": problems[name]} for name in ordered
        ],
    }
    tables = [
        Table(None, [(name, "no" if why else "ok", why or fact) for name, (fact, why) in checks.items()]),
        Table(None, [(n, "no" if problems[n] else "ok", problems[n] or "") for n in ordered], "Providers"),
    ]
    return Result(data, Card(_title(), tables))


COMMANDS = (
    Command(
        "doctor",
        "check this workspace and each provider, or really try one target",
        _doctor,
        (Argument("target", "target", optional=True),),
        (Flag("yes", "start a billed sandbox without asking", aliases=("-y",)),),
        takes_options=True,
    ),
)
