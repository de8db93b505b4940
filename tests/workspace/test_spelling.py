"""A host whose disk ignores case and the form of accents, as a Mac's does. `tests/windows` has a real one."""

import os
import types
import unicodedata

import pytest

from fabric_kernel.common.files import spelling


@pytest.fixture(autouse=True)
def folding_disk(monkeypatch):
    def fold(name):
        return unicodedata.normalize("NFD", name).casefold()

    def lexists(path):
        folder, name = os.path.split(path)
        return os.path.isdir(folder) and fold(name) in map(fold, os.listdir(folder))

    path = types.SimpleNamespace(join=os.path.join, lexists=lexists)
    monkeypatch.setattr(spelling, "os", types.SimpleNamespace(path=path, listdir=os.listdir))


async def test_a_second_spelling_stays_in_the_sandbox(bench):
    first = {"Case.txt": "1", "caf\xe9.txt": "2", "\xe9/a": "3"}
    second = {"case.txt": "4", "cafe\u0301.txt": "5", "e\u0301/a": "6"}
    copy = await bench.start(first)
    async with bench.cell():
        bench.box.write(second)
    await copy.sync()
    assert bench.host.read() == first
    assert bench.box.read() == first | second
    assert bench.user.said("differs only in case or accents")
