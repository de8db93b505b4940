"""`status`, `providers` and `allow`: how things stand."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from fabric_kernel.commands.cards import Card, Table, counted, facts
from fabric_kernel.commands.spec import Call, Command, Result
from fabric_kernel.common.requests import usage as usage_requests
from fabric_kernel.common.requests.usage import Usage
from fabric_kernel.errors import FabricError
from fabric_kernel.providers.registry import load_provider, provider_names
from fabric_kernel.reporter import format_bytes, format_duration
from fabric_kernel.sandbox.targets import open_provider, why_unusable
from fabric_kernel.supervisor.previous import find_previous
from fabric_kernel.supervisor.supervisor import Supervisor

_USAGE_SECONDS = 8.0


async def describe(supervisor: Supervisor) -> dict[str, Any]:
    """The keys of `status`, with or without a sandbox."""
    await supervisor.started()
    absence = supervisor.absence
    if supervisor.current and not absence:
        return supervisor.current.status()
    data: dict[str, Any] = dict.fromkeys(("provider", "target", "sandbox_id", "python", "problem"))
    data |= {
        "status": "no sandbox",
        "isolated": False,
        "billed": False,
        "workspace": str(supervisor.session.root),
    }
    try:
        target = getattr(absence, "target", None) or await supervisor.session.starting_target()
        provider = open_provider(target, supervisor.session.root, supervisor.session.reporter)
        data |= {"provider": target.provider, "target": target.label}
        data |= {"isolated": provider.isolated, "billed": provider.billed}
    except FabricError as error:
        return data | {"problem": str(error)}
    return data | {"problem": supervisor.problem}


def runtime_facts(data: dict[str, Any]) -> dict[str, str | None]:
    def duration(key: str) -> str | None:
        return None if data.get(key) is None else format_duration(max(data[key], 0))

    billed, lease = data.get("billed"), duration("lease_seconds")
    return {
        "sandbox": data["sandbox_id"] and " ".join(filter(None, (data["sandbox_id"], data.get("name")))),
        "image": data.get("image"),
        "python": data["python"],
        "isolated": "yes" if data["isolated"] else "no",
        "network": data.get("network") if data.get("network") != "true" else None,
        "secrets": ", ".join(data.get("secrets", ())),
        "proxy": "HTTP requests need this computer" if data.get("needs_host") else None,
        "billed_for": duration("age_seconds") if billed else None,
        "lease": lease and f"{lease}, renewed while this kernel lives",
        "ends_in": duration("ends_in_seconds"),
    }


async def _status(call: Call) -> Result:
    supervisor = call.supervisor
    data = await describe(supervisor)
    if not (
        supervisor.current
        or supervisor.has_started
        or data["problem"]
        or data["billed"]
        or call.is_beside_a_cell
    ):
        with contextlib.suppress(FabricError):  # `describe` reports it.
            await supervisor.ready()
        data = await describe(supervisor)
    notes = [data["problem"]] if data.get("problem") else []
    if data["status"] == "no sandbox":
        title = f"No sandbox is running{'' if notes else '; the next cell starts one on ' + data['target']}"
    else:
        title = f"Cells run on {data['target']}{', which is reconnecting' * (data['status'] != 'running')}"
    data["usage"] = usage = await _usage(supervisor)
    data["previous_state"] = previous = await _previous_state(supervisor)
    if previous:
        notes.append(f"`{previous['command']}` brings back the previous kernel's variables.")
    shown = runtime_facts(data) | (_usage_facts(usage) if usage else {})
    return Result(data, Card(title, [facts(**shown, workspace=data["workspace"])], notes))


async def _usage(supervisor: Supervisor) -> Usage | None:
    if (sandbox := supervisor.sandbox) and sandbox.is_connected:
        with contextlib.suppress(FabricError, TimeoutError):  # The rest of the status must still show.
            return await asyncio.wait_for(sandbox.call(usage_requests.measure), _USAGE_SECONDS)
    return None


def _usage_facts(usage: Usage) -> dict[str, str | None]:
    def share(part: int | None, words: str, whole: int | None) -> str | None:
        return None if part is None or not whole else f"{format_bytes(part)} {words} {format_bytes(whole)}"

    def listed(*parts: str | None) -> str:
        return ", ".join(filter(None, parts))

    def busy(percent: int | None) -> str | None:
        return None if percent is None else f"{percent}% busy"

    kernel = usage["kernel_memory"]
    return {
        "CPU": listed(counted(usage["cpus"] or 1, "core"), busy(usage["cpu_percent"])),
        "memory": listed(
            share(usage["memory_free"], "free of", usage["memory_total"]),
            f"this kernel has {format_bytes(kernel)}" if kernel else None,
        ),
        "disk": share(usage["disk_free"], "free of", usage["disk_total"]),
        "GPU": "; ".join(
            listed(
                gpu["name"], busy(gpu["percent"]), share(gpu["memory_used"], "used of", gpu["memory_total"])
            )
            for gpu in usage["gpus"]
        ),
    }


async def _previous_state(supervisor: Supervisor) -> dict[str, str | None] | None:
    with contextlib.suppress(FabricError):  # A store that is damaged must not hide where cells run.
        if found := await asyncio.to_thread(
            find_previous, supervisor.session, supervisor.autosaver.kernel_id
        ):
            return {
                "id": found.autosave.id if found.autosave else None,
                "created": found.autosave.created if found.autosave else None,
                "target": found.target.label if found.target else None,
                "command": found.command(await supervisor.present_target()),
            }
    return None


async def _providers(call: Call) -> Result:
    providers = []
    for name in sorted({"local", *provider_names()}):
        reason, summary = why_unusable(name, call.session.root), "the first isolated engine that works here"
        if name != "local":
            try:
                summary = load_provider(name).summary
            except FabricError:
                summary = ""
        providers.append({"name": name, "usable": reason is None, "reason": reason, "summary": summary})
    rows = [
        (str(each["name"]), "yes" if each["usable"] else "no", str(each["reason"] or each["summary"]))
        for each in sorted(providers, key=lambda each: not each["usable"])
    ]
    return Result({"providers": providers}, Card("Providers", [Table(("name", "usable", ""), rows)]))


async def _allow(call: Call) -> Result:
    project = call.session.project()
    accepted = project.allow()
    call.supervisor.forget_start_problem()
    notes = [f"It {'; '.join(accepted)}."] if accepted else []
    card = Card(f"{project.file} is confirmed, until it changes", notes=notes)
    return Result({"file": str(project.file), "accepted": accepted}, card)


STATUS = Command("status", "where cells run now, and how busy that machine is", _status, only_looks=True)
COMMANDS = (
    STATUS,
    Command("providers", "every provider, whether it is usable, and the fix", _providers, only_looks=True),
    Command("allow", "confirm this workspace's .fabric", _allow),
)
