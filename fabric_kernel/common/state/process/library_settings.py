"""Carries the settings that `library.watcher` found, each as it is at the moment of the save."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.library import paths
from fabric_kernel.common.state.library.paths import ABSENT, Path
from fabric_kernel.common.state.library.survey import generator_state, set_generator_state
from fabric_kernel.common.state.library.watcher import Setting, refill
from fabric_kernel.common.state.process.aspect import Aspect
from fabric_kernel.common.state.process.environment import SECRET_NAME, SECRET_VALUE
from fabric_kernel.common.state.recipes import ATOMS

Saved = tuple[str, Path, str, Any]
"""A setting's kind, path and source, then what to apply. This is part of the stored format."""

PROCESS_ID = "<the id of the process>"
SHORTEST_TOKEN = 12
MAX_SEARCHED = 2000


def _content(saving: Saving, setting: Setting) -> Any:
    """What to apply, or `ABSENT` if a later change has replaced the object that held the setting."""
    if setting.how in ("module", "setter", "call"):
        return setting.detail
    if paths.find(setting.path[:-1]) is ABSENT:
        return ABSENT
    value = paths.find(setting.path)
    if setting.how == "value":
        if type(value) is tuple and isinstance(paths.find(setting.path[:-1]), threading.local):
            # A library may pair a thread's value with the process's id, to notice a fork.
            return (
                tuple(PROCESS_ID if _is_same(part, saving.session.process_id) else part for part in value),
            )
        return () if value is ABSENT else (value,)
    if value is ABSENT:
        return ABSENT
    if setting.how == "generator":
        return generator_state(value)
    # Additions go around the other machine's own members, such as its fonts.
    members, earlier = list(value), set(map(id, setting.detail))
    if not earlier <= set(map(id, members)):
        return members, False, []
    middle = next((number for number, member in enumerate(members) if id(member) in earlier), 0)
    return members[:middle], True, [member for member in members[middle:] if id(member) not in earlier]


def _may_be_secret(saving: Saving, name: str, content: Any) -> bool:
    """A library may hold a login that it read from a file, and that no variable has."""
    pending = [(name, content)]
    for name, value in pending:
        kind = type(value)
        if kind is str:
            is_named = len(value) >= SHORTEST_TOKEN and SECRET_NAME.search(name)
            if is_named or SECRET_VALUE.search(value) or saving.redact(value) != value:
                return True
        elif len(pending) < MAX_SEARCHED and not callable(value) and kind.__name__ != "module":
            named = value if isinstance(value, dict) else getattr(value, "__dict__", None)
            if isinstance(named, dict):
                pending += [(key if type(key) is str else name, held) for key, held in list(named.items())]
            else:
                pending += [(name, held) for held in gc.get_referents(value)[:MAX_SEARCHED]]
    return False


def _saved(saving: Saving) -> list[Saved]:
    if "library settings" not in saving.memo:
        saving.memo["library settings"] = list(_read_settings(saving))
    return saving.memo["library settings"]


def _read_settings(saving: Saving) -> Iterator[Saved]:
    watcher = saving.session.libraries()
    calls, values = watcher.catch_up()
    for name in calls:
        saving.notice(f"what {name}() set can't be read back, and may not follow. Call it again afterwards.")
    if values:
        saving.notice(f"a change of {', '.join(values)} may not follow. If you made it, make it again.")
    for setting in list(watcher.settings.values()):
        if (content := _content(saving, setting)) is ABSENT:
            continue
        if _may_be_secret(saving, str(setting.path[-1][1]), content):
            saving.notice(f"a setting from {setting.source} may be secret, and was left out. Set it again.")
            continue
        saving.modules.add(setting.path[0][1])
        yield setting.how, setting.path, setting.source, content


def _is_plain(value: Any, depth: int = 6) -> bool:
    if type(value) in (tuple, list, dict):
        parts = value.items() if type(value) is dict else value
        return depth > 0 and all(_is_plain(part, depth - 1) for part in parts)
    return type(type(value)) is type and type(value) in ATOMS


def _capture_early(saving: Saving) -> dict[str, Any]:
    """Plain settings, such as a precision, decide how the variables load."""
    watcher = saving.session.libraries()
    return {
        "settings": [saved for saved in _saved(saving) if saved[0] != "generator" and _is_plain(saved)],
        "aliases": dict(watcher.finder.aliases),
        "explained": sorted(watcher.explained),
    }


def _apply_early(loading: Loading, early: dict[str, Any]) -> None:
    watcher = loading.session.libraries()
    watcher.finder.aliases.update(early["aliases"])
    watcher.explained.update(early["explained"])
    for saved in early["settings"]:
        try:
            _apply(loading, saved)
        except Exception:
            continue  # It may need a setting that is not plain. It comes again after the variables.


def _capture_late(saving: Saving) -> dict[str, Saved]:
    counts: dict[str, int] = {}
    parts = {}
    for saved in _saved(saving):
        if saved[0] != "module":
            counts[saved[2]] = counts.get(saved[2], 0) + 1
            parts[f"{saved[2]} #{counts[saved[2]]}"] = saved
    return parts


def _apply(loading: Loading, saved: Saved) -> None:
    how, path, source, content = saved
    watcher, detail = loading.session.libraries(), content
    if how == "value":
        owner, detail = paths.follow(path[:-1]), None
        watcher.remember(owner, path[-1], paths.find(path))
        value = content[0] if content else ABSENT
        if type(value) is tuple and isinstance(owner, threading.local):
            value = tuple(os.getpid() if _is_same(part, PROCESS_ID) else part for part in value)
        paths.put(owner, path[-1], value)
    elif how == "members":
        container, (front, keeps_own, back) = paths.follow(path), content
        detail = loading.memo.setdefault(("members before", id(container)), list(container))
        watcher.remember_members(container, detail)
        # The imports that the setting caused have added some here too.
        own = [each for each in detail if not any(_is_same(each, added) for added in (*front, *back))]
        refill(container, [*front, *(own if keeps_own else ()), *back])
    elif how == "generator":
        set_generator_state(paths.follow(path), content)
        detail = None
    elif how == "setter":
        getter, first_arguments, value = content
        if not _is_same(paths.find(getter), value):
            paths.follow(path)(*first_arguments, value)
        if _is_plain(value) and not _is_same(now := paths.find(getter), value):
            raise ValueError(f"it is {now!r} here, not {value!r}")
    elif how == "call" and ("called", path, content) not in loading.memo:
        paths.follow(path)(*content[0], **dict(content[1]))
        loading.memo["called", path, content] = True
    elif how == "module":
        paths.follow(path)
    watcher.add(Setting(how, path, source, detail))


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (_is_plain(first) and _is_plain(second) and first == second)


EARLY = Aspect("libraries' plain settings", _capture_early, _apply_early)
LATE = Aspect(
    "library setting",
    _capture_late,
    lambda loading, part: _apply(loading, part[1]),
    in_parts=True,
    loss="not carried: some of what {subject} set ({reason}). Run that line again.",
)
