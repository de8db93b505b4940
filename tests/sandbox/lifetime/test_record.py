"""A sandbox that an earlier release left running must still be found."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fabric_kernel.config.target import EnvVar
from fabric_kernel.errors import FabricError
from fabric_kernel.sandbox.lifetime.record import FORMAT, all_records, read_record, record_folder

STORED = json.loads(Path(__file__).with_name("format-1.json").read_text())


def store(content):
    record_folder(content["id"]).mkdir(exist_ok=True)
    (record_folder(content["id"]) / "record.json").write_text(json.dumps(content))


def test_a_record_of_format_1_opens_whole():
    store(STORED)
    (record,) = all_records()
    assert record.target.env == (EnvVar("TOKEN"), EnvVar("MODE", "test"))
    assert (record.machine.handle, record.kept, record.ttl_ends) == ({"id": "i7x2"}, True, STORED["until"])
    record.update(kept=False)
    assert json.loads((record.home / "record.json").read_text()) == STORED


def test_writers_of_different_fields_lose_none_of_each_others_changes():
    def count(field):
        record = read_record(STORED["id"])
        for number in range(1, 41):
            record.update(**{field: str(number)})
            assert getattr(read_record(record.id), field) == str(number)

    store(STORED | {"format": FORMAT})
    with ThreadPoolExecutor() as pool:
        list(pool.map(count, ("guard", "notebook", "folder")))


def test_only_the_lock_says_whether_there_is_an_owner():
    store(STORED | {"format": FORMAT, "owner": os.getpid(), "kept": False})
    record = read_record(STORED["id"])
    assert record.is_stray
    record.update(owner=2**31 - 1)  # As a process of another computer looks from here.
    code = (
        "from fabric_kernel.sandbox.lifetime.record import read_record\n"
        f"lock = read_record({record.id!r}).lock_as_owner({record.guard!r}); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        assert record.owner_lives
        owner.kill()
    assert not record.owner_lives


def test_a_newer_record_is_refused_by_name():
    store(STORED | {"format": 1000})
    with pytest.raises(FabricError, match=f"{STORED['id']} was made by a newer Fabric"):
        read_record(STORED["id"])
