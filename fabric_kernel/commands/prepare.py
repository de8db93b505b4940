"""`prepare`: start a target and copy ahead, while cells run where they are."""

from __future__ import annotations

import time

from fabric_kernel.commands.cards import Card, facts
from fabric_kernel.commands.reports import seconds_since
from fabric_kernel.commands.spec import TRUST, Argument, Call, Command, Flag, Result
from fabric_kernel.commands.status import describe, runtime_facts
from fabric_kernel.config.values import format_network, format_secret
from fabric_kernel.errors import UsageError
from fabric_kernel.migration.delivery import check_trust
from fabric_kernel.sandbox.startup import check_target
from fabric_kernel.supervisor import moves


async def _prepare(call: Call) -> Result:
    started, supervisor, wait = time.monotonic(), call.supervisor, call.has("wait")
    target = await call.target(call["target"])
    if target == moves.HOST:
        raise UsageError("`host` needs no preparing. `%fabric handoff host` goes there.")
    provider = check_target(call.session, target)
    if await supervisor.started() or supervisor.host:
        check_trust((await supervisor.ready()).untrusted, target.provider, call.has("trust"))
    prepared = supervisor.prepare(target, trust=call.has("trust"))
    prepared.name, prepared.source_target = call["target"], getattr(supervisor.sandbox, "target", None)
    try:
        await prepared.begin(wait=wait)
    except BaseException:
        prepared.end()
        raise
    if prepared.sandbox:
        data = prepared.sandbox.status()
    else:
        data = dict.fromkeys([*await describe(supervisor), "sandbox_workspace"])
        data |= {"provider": target.provider, "target": target.label, "sandbox_id": prepared.id}
        data |= {"status": "starting", "isolated": provider.isolated, "billed": provider.billed}
        data |= {"workspace": str(call.session.root), "image": target.image, "name": target.name}
        data |= {"persistent": False, "age_seconds": 0.0}
        data["network"] = format_network(True if target.network is None else target.network)
        data |= {"secrets": list(map(format_secret, target.secret)), "needs_host": target.needs_proxy}
    title = f"{target.label} is prepared" if wait else f"Preparing {target.label} in the background"
    note = (
        f"Cells still run here, and what they change is copied ahead. `%fabric handoff {call['target']}` "
        f"moves there, and `%fabric stop {prepared.id}` ends it."
    )
    return Result(
        data | {"seconds": seconds_since(started)}, Card(title, [facts(**runtime_facts(data))], [note])
    )


COMMANDS = (
    Command(
        "prepare",
        "start a target and copy ahead, so that the handoff to it is quick",
        _prepare,
        (Argument("target", "target"),),
        (Flag("wait", "return once the first copy is there"), TRUST),
        takes_options=True,
    ),
)
