"""Which of its inputs a `%%fabric` cell changed in place, since the notebook's copies are then stale."""

from __future__ import annotations

import pickle
import types
import zlib
from typing import Any

from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.shell.context import Context
from fabric_kernel.common.state.context import silenced, undisturbed
from fabric_kernel.common.state.session import session_of

_BY_IDENTITY = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class _Watched(dict[str, tuple[Any, int | None]]):
    """By name, each input and its checksum before the cell."""


class _Checksum:
    def __init__(self) -> None:
        self.sum = 0

    def write(self, data: Any) -> None:
        self.sum = zlib.crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self.sum)


class _Pickler(pickle.Pickler):
    """Unlike a save's digest, its output doesn't depend on what else refers to an object."""

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if isinstance(value, _BY_IDENTITY):
            return str, (id(value),)
        try:
            reduction = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # It can't be pickled, as a lock can't, and so only its replacement shows.
            return str, (id(value),)
        if isinstance(reduction, str):
            return str, (reduction,)
        # Reducers may make a new function each time, so that is left out.
        return (str, (), reduction[1:3], *reduction[3:5])


def _checksum(value: Any) -> int | None:
    checksum = _Checksum()
    try:
        with undisturbed(), silenced():
            _Pickler(checksum, pickle.HIGHEST_PROTOCOL, buffer_callback=checksum.write).dump(value)
    except Exception:  # It is nested too deeply, say, and so may have changed.
        return None
    return checksum.sum


@shell_requests.watch_inputs.handler
def watch_inputs(context: Context, names: list[str]) -> None:
    watched, namespace = session_of(context.shell).cache(_Watched), context.shell.user_ns
    watched.clear()
    watched.update(
        {name: (namespace[name], _checksum(namespace[name])) for name in names if name in namespace}
    )


@shell_requests.changed_inputs.handler
def changed_inputs(context: Context) -> list[str]:
    watched = session_of(context.shell).cache(_Watched)
    changed = [
        name for name, (value, before) in watched.items() if before is None or before != _checksum(value)
    ]
    watched.clear()
    return changed
