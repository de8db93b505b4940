"""A sandbox that an earlier release left running must still be found."""

import json
from pathlib import Path

import pytest

from fabric_kernel.config.target import EnvVar
from fabric_kernel.errors import FabricError
from fabric_kernel.sandbox.lifetime.record import all_records, read_record, record_folder

STORED = json.loads(Path(__file__).with_name("format-1.json").read_text())


def store(content):
    record_folder(content["id"]).mkdir(exist_ok=True)
    (record_folder(content["id"]) / "record.json").write_text(json.dumps(content))


def test_a_record_of_format_1_opens_whole():
    store(STORED)
    (record,) = all_records()
    assert record.target.env == (EnvVar("TOKEN"), EnvVar("MODE", "test"))
    assert (record.machine.handle, record.kept, record.ttl_ends) == ({"id": "i7x2"}, True, STORED["until"])
    record.write()
    assert json.loads((record.home / "record.json").read_text()).keys() >= STORED.keys()


def test_a_newer_record_is_refused_by_name():
    store(STORED | {"format": 1000})
    with pytest.raises(FabricError, match=f"{STORED['id']} was made by a newer Fabric"):
        read_record(STORED["id"])
