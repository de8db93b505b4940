"""One load: each record in turn, and the report."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.state import process
from fabric_kernel.common.state.context import (
    Loading,
    collect_if_owed,
    count_all_as_old,
    silenced,
    undisturbed,
)
from fabric_kernel.common.state.namespace import variables_of
from fabric_kernel.common.state.reader import Reader
from fabric_kernel.common.state.recipes import Failed
from fabric_kernel.common.state.saver import FORMAT
from fabric_kernel.common.state.session import session_of
from fabric_kernel.common.state.storage import Fetcher, Source
from fabric_kernel.common.state.unnoticed import thread_in_own_code


class _TellingFetcher(Fetcher):
    """Names the variables whose text was changed to follow the workspace, or could not be."""

    loading: Loading

    def rebase(self, text: str) -> str:
        moved = super().rebase(text)
        if self.loading.variable.isidentifier():
            if moved is not text:
                self.loading.notice(
                    f"paths in the workspace now begin with {self.loading.session.workspace}."
                )
            for old in self.old_folders if moved is text else ():
                if f"{old}/" in text or f"{old}\\" in text:
                    self.loading.notice(f"text or code still mentions the old workspace, {old}.")
        return moved


def load_state(
    shell: Any,
    saved: dict[str, Any],
    source: Source,
    replace: bool,
    on_variable: Callable[[str], None],
    homes: dict[str, str],
) -> dict[str, Any]:
    if saved.get("format") != FORMAT:
        raise AgentError(
            f"These variables are in format {saved.get('format')!r}, and this Fabric reads format {FORMAT}. "
            "Upgrade fabric-kernel to load them.",
            "snapshot",
        )
    session = session_of(shell)
    fetcher = _TellingFetcher(source, saved["workspace"], session.workspace)
    loading = fetcher.loading = Loading(session, fetcher, replace, homes)
    loading.is_from_other_python = saved["python"] != "{}.{}".format(*sys.version_info)
    reader = Reader(loading)
    lost = {entry["name"]: entry for entry in saved["not_carried"]}
    kept = _unsaved_to_keep(loading, saved)
    with undisturbed():
        records = [record for group in saved["index"] for record in fetcher.unpickle(group)]
        if replace:
            if session.sources and "%imports" in (keys := {record[0] for record in records}):
                process.undo_later_changes(loading, keys)
            # The old values go first, to make room, unless a thread would miss their names meanwhile.
            _clear(loading, [*kept, *saved["variables"]] if thread_in_own_code(session) else kept)
            collect_if_owed(session)
        importlib.invalidate_caches()
        for key, pages, links, is_whole, cell, text in records:
            is_variable = key in saved["variables"] or key in lost
            loading.variable = key
            on_variable(key if is_variable else process.label(key))
            with silenced():
                value = reader.read(key, pages, links)
            if not is_whole:
                continue
            if type(value) is Failed and is_variable:
                lost[key] = {"name": key, "reason": value.reason, "cell": cell, "source": text}
                if replace:
                    _remove(loading, key)
            elif type(value) is Failed:
                process.report_loss(loading, key, value.reason)
            elif is_variable:
                shell.user_ns[key] = value
                session.origins[key] = (cell, text)
            else:
                process.apply(loading, key, value)
        loading.memo.clear()  # `loading` is in a cycle, and would keep these alive for long.
        if replace:
            count_all_as_old(session)
    shell.user_ns.update(saved.get("bindings", {}))
    session.bindings.start_over()
    for name in kept:
        loading.variable = name
        loading.notice("kept as it is now, since it can't be saved.")
        if saved.get("keeps_unsaved"):
            lost.pop(name, None)
    if replace:
        session.lost = [name for name in lost if name not in kept]
    return {
        "carried": [name for name in saved["carried"] if name not in lost],
        "not_carried": list(lost.values()),
        "notices": list(dict.fromkeys(saved["notices"] + loading.notices())),
    }


def _unsaved_to_keep(loading: Loading, saved: dict[str, Any]) -> list[str]:
    """The present variables that stay, because nothing could give them back."""
    names = [name for name in saved.get("keep", ()) if name not in saved["variables"]]
    for lost in saved["not_carried"] if saved.get("keeps_unsaved") else ():
        if loading.session.origins.get(lost["name"], (None, ""))[0] == lost["cell"]:
            names.append(lost["name"])
    return [name for name in names if name in loading.shell.user_ns]


def _clear(loading: Loading, kept: list[str]) -> None:
    origins = loading.session.origins
    for name in variables_of(loading.session).keys() - kept:
        _remove(loading, name)
    for name in origins.keys() - kept:
        del origins[name]
    loading.session.statements.clear()


def _remove(loading: Loading, name: str) -> None:
    shell = loading.shell
    if name in loading.session.first_hidden and name in shell.user_ns_hidden:
        shell.user_ns[name] = shell.user_ns_hidden[name]
    else:
        shell.user_ns.pop(name, None)
    loading.session.origins.pop(name, None)
