"""One save: the records, in the order that they must load, and their description."""

from __future__ import annotations

import hashlib
import sys
import zlib
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.state import process
from fabric_kernel.common.state.context import Saving, silenced, undisturbed
from fabric_kernel.common.state.digests import Digests
from fabric_kernel.common.state.kinds.references import find_fixtures
from fabric_kernel.common.state.namespace import variables_of
from fabric_kernel.common.state.order import in_loading_order
from fabric_kernel.common.state.process.environment import secret_values
from fabric_kernel.common.state.session import session_of
from fabric_kernel.common.state.storage import CHUNK, Sink, Store, put_constants
from fabric_kernel.common.state.unnoticed import thread_in_own_code
from fabric_kernel.common.state.writer import Record, Writer

FORMAT = 1
MAX_CELL_TEXT = 2000
# A mere look at a variable adds to these.
_HISTORY = ("%In", "%Out", "%statements", "%imports", "%hashes")


def save_state(shell: Any, sink: Sink, names: list[str] | None) -> dict[str, Any]:
    session = session_of(shell)
    if missing := [name for name in names or () if name not in shell.user_ns]:
        raise AgentError(f"There is no variable called {missing[0]!r}. Define it first.", "not-found")
    variables = variables_of(session) if names is None else {name: shell.user_ns[name] for name in names}
    with undisturbed():
        saving = Saving(session, Store(sink), variables, whole=names is None)
        saving.secrets = secret_values(session)
        find_fixtures(saving)
        thread = saving.running_thread = thread_in_own_code(session)
        if thread and saving.whole:
            saving.notice(
                f"the thread {thread} is not carried. It ran on during the save, so the variables that it "
                "changes may be from different moments."
            )
        before, after = process.capture(saving) if saving.whole else ({}, {})
        values = before | in_loading_order(variables) | after
        writer, digests = Writer(saving), Digests(saving)
        records: dict[str, Record] = {}
        digest_of: dict[str, str] = {}
        with silenced():
            for key, value in values.items():
                saving.variable = key
                records[key] = writer.write(key, value)
                if issubclass(type(value), type) and not records[key].failure:
                    saving.definitions.add(id(value))
                if key not in after:
                    digest_of[key] = digests.add(records[key], value)
                if records[key].failure and key not in variables:
                    process.report_loss(saving, key, str(records[key].failure))
        return _describe(saving, records, digest_of)


def _needed(records: dict[str, Record]) -> list[Record]:
    wanted = {key for key, record in records.items() if not record.failure}
    for key, record in reversed(records.items()):
        if key in wanted:
            wanted.update(lender for lender, _ in record.links)
    return [record for key, record in records.items() if key in wanted]


def _process_digest(saving: Saving, records: dict[str, Record]) -> str:
    """Follows the process's state, such as seeds and options, but not the history that every cell adds to."""
    digest = hashlib.blake2b(digest_size=16)
    for key, record in records.items():
        if key not in saving.variables and key.partition(":")[0] not in _HISTORY:
            digest.update(repr((key, record.pages)).encode(errors="replace"))
    return digest.hexdigest()


def _origin(saving: Saving, name: str) -> tuple[int | None, str]:
    cell, text = saving.session.origins.get(name, (None, ""))
    return cell, saving.redact(text)[:MAX_CELL_TEXT]


def _store_index(saving: Saving, records: list[Record]) -> list[Any]:
    """Small records share chunks, in groups that end at certain names, so a change touches one group."""
    groups, group, size = [], [], 0
    for record in records:
        group.append(
            (record.key, record.pages, record.links, not record.failure, *_origin(saving, record.key))
        )
        size += sum(map(len, record.pages)) + 8 * len(record.links)
        is_cut = zlib.crc32(record.key.encode(errors="replace")) % 32 == 0 or size > CHUNK // 4
        if is_cut or record is records[-1]:
            groups.append(list(put_constants(saving.store, group, inline=False)))
            group, size = [], 0
    return groups


def _describe(saving: Saving, records: dict[str, Record], digests: dict[str, str]) -> dict[str, Any]:
    needed = _needed(records)
    index = _store_index(saving, needed)
    chunks, size = saving.store.take_count()
    for record in needed:
        chunks += record.chunks
        size += record.size - sum(len(page) for page in record.pages if isinstance(page, bytes))
    variables, not_carried = {}, []
    sizes: dict[int, int] = {}
    for name, value in saving.variables.items():
        if reason := records[name].failure:
            cell, source = _origin(saving, name)
            not_carried.append(
                {"name": name, "reason": saving.redact(reason), "cell": cell, "source": source}
            )
        else:
            own_size = sizes.setdefault(id(value), records[name].size)
            variables[name] = {"type": type(value).__name__, "size": own_size, "digest": digests[name]}
    session = saving.session
    return {
        "format": FORMAT,
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "workspace": list(dict.fromkeys([session.workspace, session.real_workspace])),
        "index": index,
        "chunks": list(dict.fromkeys(chunks)),
        "bytes": size,
        "carried": [name for name in variables if name != "_exit_code"],  # `!` sets it; it moves unnamed.
        "not_carried": not_carried,
        "notices": [saving.redact(notice) for notice in saving.notices()],
        "variables": variables,
        "process_digest": _process_digest(saving, records),
        "execution_count": saving.shell.execution_count,
        "modules": sorted(
            {name.partition(".")[0] for name in saving.modules} - {"builtins", "fabric_kernel"}
        ),
    }
