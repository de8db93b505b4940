"""A digest per variable that follows its value, and as far as possible nothing else."""

from __future__ import annotations

import copy
import hashlib
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.storage import StorageFailure, Store
from fabric_kernel.common.state.writer import Record, Writer

# Past these, a shared object counts as changed whenever the variable that it was first found in has.
MAX_BORROWED = 50
MAX_OBJECTS = 100


class _NoLargeData:
    def put(self, data: bytes | memoryview) -> list[str]:
        raise OverflowError


def _hash(record: Record, borrowed: list[str]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for page in record.pages:
        digest.update(page if isinstance(page, bytes) else repr(page).encode())
    digest.update(repr(([number for key, number in record.links if not key], borrowed)).encode())
    return digest.hexdigest()


class Digests:
    def __init__(self, saving: Saving) -> None:
        self._saving = saving
        self._of_records: dict[str, str] = {}
        self._of_objects: dict[int, str | None] = {}

    def add(self, record: Record, value: Any) -> str:
        if record.borrowed and record.borrowed[0][1] is value and self._of_objects.get(id(value)):
            digest = str(self._of_objects[id(value)])
        else:
            few = len(record.borrowed) <= MAX_BORROWED
            places = (link for link in record.links if link[0])
            digest = _hash(
                record,
                [
                    (few and self._of_small(item)) or f"{self._of_records[key]}{number}"
                    for (key, number), (_, item) in zip(places, record.borrowed, strict=True)
                ],
            )
        self._of_records[record.key] = self._of_objects[id(value)] = digest
        return digest

    def _of_small(self, value: Any) -> str | None:
        if id(value) not in self._of_objects:
            trial = copy.copy(self._saving)
            trial.store, trial.memo = Store(_NoLargeData()), {}
            try:
                record = Writer(trial, MAX_OBJECTS).write("trial", value)
                self._of_objects[id(value)] = None if record.failure else _hash(record, [])
            except StorageFailure:
                self._of_objects[id(value)] = None
        return self._of_objects[id(value)]
