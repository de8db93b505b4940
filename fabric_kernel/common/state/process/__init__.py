"""What cells change outside their variables. Each aspect is a record, under a key that no variable has."""

from __future__ import annotations

import sys
from typing import Any, cast

from fabric_kernel.common.state.context import Context, Loading, Saving
from fabric_kernel.common.state.namespace import variables_of
from fabric_kernel.common.state.process import (
    environment,
    libraries,
    library_settings,
    loggers,
    machine,
    modules,
    own_modules,
    patches,
    settings,
    shell,
)
from fabric_kernel.common.state.process.aspect import Aspect
from fabric_kernel.common.state.recipes import explain
from fabric_kernel.common.state.storage import STOPS, Store

BEFORE_VARIABLES = [
    *environment.ASPECTS,
    *machine.ASPECTS,
    modules.IMPORTS,
    shell.EXTENSIONS,
    *libraries.EARLY,
    library_settings.EARLY,
    modules.REDUCERS,
]
# Random state is last, since anything before it may draw numbers.
AFTER_VARIABLES = [
    *own_modules.ASPECTS,
    library_settings.LATE,
    *patches.ASPECTS,
    *shell.ASPECTS,
    *loggers.ASPECTS,
    *settings.ASPECTS,
    *libraries.ASPECTS,
]
BY_NAME = {aspect.name: aspect for aspect in BEFORE_VARIABLES + AFTER_VARIABLES}
_LASTING = ("extension", "patch", "hook", "%config", "signal handler", "library setting")


def _capture(saving: Saving, aspects: list[Aspect]) -> dict[str, Any]:
    values = {}
    for aspect in aspects:
        if not aspect.is_present():
            continue
        try:
            value = aspect.capture(saving)
        except Exception as error:
            report_loss(saving, f"%{aspect.name}", explain(error))
            continue
        if aspect.in_parts:
            values.update({f"%{aspect.name}:{part}": held for part, held in value.items()})
        else:
            values[f"%{aspect.name}"] = value
    return values


def capture(saving: Saving) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values to load before the variables, and those to load after them."""
    return _capture(saving, BEFORE_VARIABLES), _capture(saving, AFTER_VARIABLES)


def apply(loading: Loading, key: str, value: Any) -> None:
    name, _, part = key[1:].partition(":")
    try:
        aspect = BY_NAME[name]
        aspect.apply(loading, (part, value) if aspect.in_parts else value)
    except STOPS:
        raise
    except BaseException as error:
        report_loss(loading, key, explain(error))


def label(key: str) -> str:
    name, _, part = key[1:].partition(":")
    return f"{name} ({part.partition(' #')[0]})" if part else name


def report_loss(context: Context, key: str, reason: str) -> None:
    name, _, part = key[1:].partition(":")
    # `_` and its like repeat entries of `Out`.
    if name != "Out" or part.isdigit():
        text = BY_NAME[name].loss if name in BY_NAME else Aspect._field_defaults["loss"]
        context.variable = key
        context.notice(
            text.format(label=label(key), part=part, subject=part.partition(" #")[0], reason=reason)
        )


def undo_later_changes(loading: Loading, keys: set[str]) -> None:
    """Deals with what this process has and the snapshot, whose records are `keys`, says nothing of."""
    for aspect in AFTER_VARIABLES:
        if aspect.reset and aspect.is_present() and f"%{aspect.name}" not in keys:
            try:
                aspect.reset(sys.modules[aspect.module])
            except Exception as error:
                loading.notice(f"{aspect.name} could not be reset ({explain(error)}).")
    session = loading.session
    try:
        session.libraries().undo()
    except Exception as error:
        loading.notice(f"later settings of libraries could not all be taken back ({explain(error)}).")
    # Capturing stores nothing.
    present = Saving(session, cast(Store, None), variables_of(session), whole=True)
    lasting = _capture(present, [BY_NAME[name] for name in _LASTING])
    if later := [label(key) for key in lasting if key not in keys]:
        loading.notice(f"still in effect, though newer than the snapshot: {', '.join(dict.fromkeys(later))}.")
