import ctypes
import os
import types

import pytest

from fabric_kernel.common.files import fsevents, inotify, tracker
from fabric_kernel.common.files.tracker import Tracker

IS_FILE, IS_FOLDER, KERNEL_DROPPED = 0x10000, 0x20000, 0x5


class CoreServices:
    """Holds events back until a marker is written, as the real one may."""

    def __init__(self):
        self.held, self.streams, self.answers, self.starts = [], set(), True, True

    def library(self):
        functions = dict.fromkeys(fsevents._SIGNATURES, lambda *_: 1) | {
            "FSEventStreamCreate": lambda *arguments: self._create(*arguments),
            "FSEventStreamStart": lambda _: self.starts,
            "FSEventStreamRelease": lambda stream: self.streams.remove(stream),
        }
        return types.SimpleNamespace(**functions)

    def _create(self, allocator, callback, *_):
        self._callback = callback
        self.streams.add(7)
        return 7

    def marked(self, path):
        if self.answers:
            events, self.held = [*self.held, (path, IS_FOLDER)], []
            paths = (ctypes.c_char_p * len(events))(*(os.fsencode(path) for path, _ in events))
            flags = (ctypes.c_uint32 * len(events))(*(flags for _, flags in events))
            self._callback(7, None, len(events), paths, flags, None)


@pytest.fixture
def system(monkeypatch, on_macos):
    system, load, remove = CoreServices(), ctypes.CDLL, os.rmdir

    def rmdir(path, **how):
        remove(path, **how)
        if "fabric-markers-" in os.path.dirname(path):
            system.marked(path)

    on_macos(tracker, inotify)
    monkeypatch.setattr(tracker, "_WORTH_FSEVENTS", 2)
    monkeypatch.setattr(os, "rmdir", rmdir)
    monkeypatch.setattr(
        ctypes,
        "CDLL",
        lambda name, **how: system.library() if name == fsevents._LIBRARY else load(name, **how),
    )
    return system


@pytest.fixture
def watching(system, folder):
    for name in ("a", "data/b", "data/caf\xe9/c", "ignored/d"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    watching = Tracker(str(folder), lambda path, _: path != "ignored")
    watching.changes()
    yield watching
    watching.close()
    assert not system.streams


def test_nothing_is_scanned_until_an_event_comes(watching, system, folder, monkeypatch):
    (folder / "a").write_text("before the stream began")
    assert [*watching.changes()] == ["a"]
    monkeypatch.setattr(tracker, "walk", None)
    system.held.append((folder / "ignored/d", IS_FILE))
    assert watching.quiet()
    (folder / "data/b").write_text("an instant before the cell")
    system.held.append((folder / "data/b", IS_FILE))
    assert [*watching.changes()] == ["data/b"]


@pytest.mark.parametrize(
    "event",
    [
        ("data/cafe\u0301/c", IS_FILE),
        ("data", IS_FOLDER),
        ("", KERNEL_DROPPED),
        ("/spelt/otherwise", IS_FILE),
    ],
)
def test_a_vague_event_leads_to_a_scan(watching, system, folder, event):
    watching.changes()
    (folder / "data/caf\xe9/c").write_text("new")
    system.held.append((folder / event[0], event[1]))
    assert [*watching.changes()] == ["data/caf\xe9/c"]


@pytest.mark.parametrize("fault", ["answers", "starts"])
def test_a_stream_that_fails_hides_no_change(watching, system, folder, monkeypatch, fault):
    monkeypatch.setattr(fsevents, "_MARKER_SECONDS", 0.01)
    setattr(system, fault, False)
    watching.changes()
    (folder / "a").write_text("unheard")
    assert [*watching.changes()] == ["a"]
