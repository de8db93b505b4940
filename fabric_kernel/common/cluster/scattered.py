"""Lets scattered data outlive a worker. Dask has no way to compute it again, so it is given one."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import pickle
import tempfile
import weakref
from typing import Any

from dask.task_spec import DataNode
from distributed import Scheduler
from distributed.protocol.core import dumps, loads


class _OnDisk:
    """A value as the scheduler got it, still serialized. A worker unpickles this as the value itself."""

    def __init__(self, serialized: Any, folder: str | None) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="scattered-", dir=folder)
        weakref.finalize(self, _remove, self._path)
        with open(descriptor, "wb") as file:
            pickle.dump(list(map(pickle.PickleBuffer, dumps([serialized]))), file, 5)

    def __reduce__(self) -> tuple[Any, ...]:
        with open(self._path, "rb") as file:
            return _load, (pickle.load(file),)


def _load(frames: list[bytes]) -> Any:
    return loads(frames)[0]


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def keep_scattered_data(scheduler: Scheduler, folder: str | None) -> None:
    """Each value has a file in `folder` for as long as Dask knows its key."""
    scatter = scheduler.handlers["scatter"]

    def write(data: dict[Any, Any]) -> dict[Any, _OnDisk]:
        try:
            return {key: _OnDisk(value, folder) for key, value in data.items()}
        except OSError as error:
            logging.getLogger("distributed").warning("Scattered data is lost if its worker is: %s", error)
            return {}

    @functools.wraps(scatter)
    async def scatter_and_keep(data: dict[Any, Any], **options: Any) -> Any:
        kept = await asyncio.to_thread(write, data)
        keys = await scatter(data=data, **options)
        for key, value in kept.items():
            if (task := scheduler.tasks.get(key)) and task.run_spec is None:
                task.run_spec, task.priority = DataNode(key, value), task.priority or (0, 0, 0)
        return keys

    scheduler.handlers["scatter"] = scatter_and_keep
