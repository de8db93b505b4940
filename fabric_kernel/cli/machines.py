"""Which sandbox or target a command line means."""

from __future__ import annotations

from pathlib import Path

from fabric_kernel.commands.spec import Call
from fabric_kernel.config.folders import find_root
from fabric_kernel.config.options import split_target
from fabric_kernel.config.target import LOCAL_ISOLATED, Target
from fabric_kernel.errors import UsageError
from fabric_kernel.sandbox.lifetime.record import Record, all_records, find_record
from fabric_kernel.sandbox.scratch import is_scratch
from fabric_kernel.sandbox.targets import check_provider_name


def in_this_workspace(call: Call) -> list[Record]:
    """Those of `--provider`, if it is given. Oldest first."""
    session = call.session
    records = [
        record
        for record in all_records()
        if find_root(Path(record.project)) == session.root and not is_scratch(record.workspace)
    ]
    if not call.has("provider"):
        return records
    wanted = split_target(call["provider"])[0]
    if wanted != "ssh":
        target = session.project().resolve(wanted)
        check_provider_name(target.provider)
        wanted = target.label
    names = LOCAL_ISOLATED if wanted == "local" else {wanted}
    return [record for record in records if names & {record.target.provider, record.target.label}]


def chosen_record(call: Call) -> Record | None:
    """That of `--id`, else this workspace's newest."""
    if call.has("id"):
        return find_record(call["id"])
    started = [each for each in in_this_workspace(call) if each.status != "starting"]
    usable = [each for each in started if not (each.is_stray or each.job)]
    return usable[-1] if usable else None


async def chosen_target(call: Call) -> Target:
    """That of `--provider`, else the one that a kernel would start on here."""
    if call.has("target") and call.has("provider"):
        raise UsageError("The target is given twice. Leave out --provider.")
    if typed := call.get("target") or call.get("provider"):
        name, flags = split_target(typed)
        return await call.session.resolve(name, [*flags, *call.options])
    return await call.session.starting_target(call.options)
