"""`cluster`: Dask workers in sandboxes, and a client for them in the notebook."""

from __future__ import annotations

import dataclasses
import keyword
import re
import sys
import time
from typing import Any

from fabric_kernel.commands.cards import Card, Table, counted, facts
from fabric_kernel.commands.reports import seconds_since
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.config.target import Target
from fabric_kernel.errors import UsageError
from fabric_kernel.reporter import format_duration
from fabric_kernel.sandbox.startup import check_target

_MAX_WORKERS = 256
_MAX_THREADS = 1024


def _number(call: Call, flag: str, least: int, most: int) -> int | None:
    text = call.get(flag)
    if text is not None and not (re.fullmatch("[0-9]{1,6}", text) and least <= int(text) <= most):
        raise UsageError(f"--{flag} takes a whole number from {least} to {most}, and not '{text[:80]}'.")
    return None if text is None else int(text)


def _describe(call: Call) -> dict[str, Any]:
    clusters = call.supervisor.clusters
    cluster = clusters.current
    workers = [
        sandbox.status() | {"joined": sandbox.id in cluster.scheduler.joined}
        for sandbox in (cluster.sandboxes if cluster else ())
        if cluster
    ]
    return {"workers": workers, "dashboard": clusters.dashboard, "client": cluster and clusters.name}


def _card(data: dict[str, Any]) -> Card:
    if not data["client"]:
        return Card("No cluster is running", notes=["`%fabric cluster TARGET --workers N` starts one."])
    rows = [
        (
            each["sandbox_id"],
            each["target"],
            each["status"] if each["joined"] or each["status"] != "running" else "starting",
            format_duration(each["age_seconds"]),
            "" if each["ends_in_seconds"] is None else format_duration(max(each["ends_in_seconds"], 0)),
        )
        for each in data["workers"]
    ]
    return Card(
        f"`{data['client']}` has a cluster of {counted(len(rows), 'worker')}",
        [facts(dashboard=data["dashboard"]), Table(("worker", "on", "status", "age", "ends in"), rows)],
        ["It ends with this kernel, at a handoff, or with `%fabric cluster stop`."],
    )


async def _target(call: Call) -> Target:
    if call["target"].lower() == "host":
        raise UsageError("Workers run in sandboxes. For this computer, name `subprocess`.")
    target = await call.target(call["target"])
    if target.name:
        raise UsageError("--name is for one machine that stays, and workers come and go. Leave it out.")
    check_target(call.session, target)
    target = dataclasses.replace(target, keep_running=None)
    # A target alone means the workers that are there, whatever options they were started with.
    cluster = call.supervisor.clusters.current
    alike = [each for each in (cluster.groups if cluster else ()) if each.label == call["target"]]
    return alike[0] if len(alike) == 1 and not call.options else target


async def _cluster(call: Call) -> Result:
    started, supervisor, word = time.monotonic(), call.supervisor, call.get("target")
    count, threads = _number(call, "workers", 0, _MAX_WORKERS), _number(call, "threads", 1, _MAX_THREADS)
    if word is None or word.lower() == "stop":
        if call.options or call.values.keys() - {"target", "json"}:
            raise UsageError("Options need a target: it is `%fabric cluster TARGET --workers N`.")
        data = _describe(call)
        if word is None:
            return Result(data, _card(data))
        await supervisor.clusters.stop()
        stopped = [each["sandbox_id"] for each in data["workers"]]
        title = f"The cluster and its {counted(len(stopped), 'worker')} are stopped"
        card = Card(title if data["client"] else "No cluster is running")
        return Result(_describe(call) | {"stopped": stopped}, card)
    if count is None:
        raise UsageError(f"Say how many workers: `%fabric cluster {word[:80]} --workers N`.")
    if (name := call.get("as")) and (not name.isidentifier() or keyword.iskeyword(name)):
        raise UsageError(f"--as takes a variable's name, and '{name[:80]}' is not one.")
    target = await _target(call)
    notebook = await supervisor.ready()
    scheduler = supervisor.sandbox.target.provider if supervisor.sandbox else "subprocess"
    if sys.platform == "win32" and "subprocess" in (scheduler, target.provider):  # They need Unix sockets.
        raise UsageError(
            "No part of a cluster can run on Windows. Hand off to Linux, and put the workers there."
        )
    if count or supervisor.clusters.current:
        if supervisor.sandbox:
            await supervisor.sandbox.sync_before_leaving()  # The workers get the host's files.
            supervisor.code_begins()
        await supervisor.clusters.resize(notebook, target, count, threads, name, call.has("trust"))
    data = _describe(call)
    return Result(data | {"seconds": seconds_since(started)}, _card(data))


COMMANDS = (
    Command(
        "cluster",
        "Dask workers on a target, and their client; alone, shows them; `stop` ends them",
        _cluster,
        (Argument("target", "cluster", optional=True),),
        (
            Flag("workers", "how many workers that target is to have", "N"),
            Flag("threads", "how many tasks each runs at once: by default one for each CPU", "N"),
            Flag("as", "the variable for the client, in place of `client`", "NAME"),
            Flag("trust", "let isolated sandboxes and this computer run each other's code"),
        ),
        takes_options=True,
    ),
)
