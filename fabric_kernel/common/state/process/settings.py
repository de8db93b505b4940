"""Settings of the interpreter and of the standard library."""

from __future__ import annotations

import array
import importlib
import os
import signal
import sys
import warnings
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.csv_files import describe_dialect
from fabric_kernel.common.state.kinds.functions import is_from_notebook
from fabric_kernel.common.state.process.aspect import Aspect

# For each setting, its module, its getter and its setter.
SIMPLE = {
    "recursion limit": ("sys", "getrecursionlimit", "setrecursionlimit"),
    "digits": ("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "switch interval": ("sys", "getswitchinterval", "setswitchinterval"),
    "CSV field size": ("csv", "field_size_limit", "field_size_limit"),
    "socket timeout": ("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "first weekday": ("calendar", "firstweekday", "setfirstweekday"),
}
DECIMAL_SETTINGS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


def _capture_simple(saving: Saving) -> dict[str, Any]:
    getters = {name: getattr(sys.modules.get(module), get, None) for name, (module, get, _) in SIMPLE.items()}
    return {name: get() for name, get in getters.items() if get}


def _apply_simple(loading: Loading, values: dict[str, Any]) -> None:
    for name in values.keys() & SIMPLE.keys():
        module, _, setter = SIMPLE[name]
        if put := getattr(importlib.import_module(module), setter, None):
            put(values[name])


def _capture_decimal(saving: Saving) -> tuple[Any, ...]:
    context = sys.modules["decimal"].getcontext()
    traps = " ".join(trap.__name__ for trap, is_set in context.traps.items() if is_set)
    return traps, *(getattr(context, name) for name in DECIMAL_SETTINGS)


def _apply_decimal(loading: Loading, saved: tuple[Any, ...]) -> None:
    import decimal

    context = decimal.getcontext()
    for name, value in zip(DECIMAL_SETTINGS, saved[1:], strict=True):
        setattr(context, name, value)
    for trap in list(context.traps):
        context.traps[trap] = trap.__name__ in saved[0].split()


def _added_filters(first: list[Any]) -> list[Any]:
    """Setting one of Python's own again, as in ignoring DeprecationWarning, only moves it to the front."""
    added, place = [], len(first)
    for entry in reversed(warnings.filters):
        if entry in first[:place]:
            place = first.index(entry)
        else:
            added.append(entry)
            place = place if place == len(first) else 0
    return added[::-1]


def _capture_filters(saving: Saving) -> list[Any]:
    """Leaves out those about packages that the notebook never imported, which would have to follow it."""
    homes = {"builtins", "__main__", *(name.partition(".")[0] for name in saving.facts.imports)}
    added = _added_filters(saving.session.first_filters)
    return [entry for entry in added if entry[2].__module__.partition(".")[0] in homes]


def _apply_filters(loading: Loading, added: list[Any]) -> None:
    kept = loading.session.first_filters if loading.replace else warnings.filters
    filters = added + [entry for entry in kept if entry not in added]
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _capture_locale(saving: Saving) -> str | None:
    locale = sys.modules["locale"]
    return locale.setlocale(locale.LC_ALL) if "setlocale(" in saving.facts.hints else None


def _apply_locale(loading: Loading, name: str | None) -> None:
    if name:
        locale = importlib.import_module("locale")
        locale.setlocale(locale.LC_ALL, name)


def _capture_dialects(saving: Saving) -> dict[str, Any]:
    csv = sys.modules["csv"]
    added = [name for name in csv.list_dialects() if name not in ("excel", "excel-tab", "unix")]
    return {name: describe_dialect(csv.get_dialect(name)) for name in added}


def _apply_dialect(loading: Loading, part: tuple[str, Any]) -> None:
    importlib.import_module("csv").register_dialect(part[0], **part[1])


def _capture_umask(saving: Saving) -> int | None:
    if "umask(" not in saving.facts.hints:
        return None
    os.umask(mask := os.umask(0o077))
    return mask


def _capture_handlers(saving: Saving) -> dict[str, Any]:
    """By name, since numbers differ between systems. ipykernel sets SIGINT's anew for each cell."""
    handlers = {each.name: signal.getsignal(each) for each in signal.Signals if each != signal.SIGINT}
    return {name: handler for name, handler in handlers.items() if is_from_notebook(saving, handler)}


def _apply_handler(loading: Loading, part: tuple[str, Any]) -> None:
    signal.signal(signal.Signals[part[0]], part[1])


def _capture_conversions(saving: Saving) -> list[dict[Any, Any]]:
    sqlite3 = sys.modules["sqlite3"]
    return [
        {key: held for key, held in table.items() if getattr(held, "__module__", "") != "sqlite3.dbapi2"}
        for table in (sqlite3.adapters, sqlite3.converters)
    ]


def _apply_conversions(loading: Loading, added: list[dict[Any, Any]]) -> None:
    if not any(added):
        return
    import sqlite3

    for (kind, _), adapter in added[0].items():
        sqlite3.register_adapter(kind, adapter)
    sqlite3.converters.update(added[1])


def _capture_random(saving: Saving) -> tuple[Any, ...]:
    version, words, next_gaussian = sys.modules["random"].getstate()
    return version, array.array("I", words).tobytes(), next_gaussian


def _apply_random(loading: Loading, state: tuple[Any, ...]) -> None:
    importlib.import_module("random").setstate((state[0], tuple(array.array("I", state[1])), state[2]))


ASPECTS = [
    Aspect("interpreter settings", _capture_simple, _apply_simple),
    Aspect("decimal context", _capture_decimal, _apply_decimal, "decimal"),
    Aspect("warning filters", _capture_filters, _apply_filters),
    Aspect("locale", _capture_locale, _apply_locale, "locale"),
    Aspect("CSV dialect", _capture_dialects, _apply_dialect, "csv", in_parts=True),
    Aspect("umask", _capture_umask, lambda loading, mask: mask is None or os.umask(mask)),
    Aspect("signal handler", _capture_handlers, _apply_handler, in_parts=True),
    Aspect("SQLite's adapters and converters", _capture_conversions, _apply_conversions, "sqlite3"),
    Aspect("random state", _capture_random, _apply_random, "random"),
]
