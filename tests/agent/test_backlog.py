import errno
import threading

import pytest

from fabric_kernel.agent.chunks.backlog import Backlog
from fabric_kernel.common.chunks.addresses import address, fingerprint
from fabric_kernel.common.chunks.packs import PackReader, PackWriter

PIECES = [b"%d" % number * 5000 for number in range(200)]


def add_all(backlog):
    for piece in PIECES:
        backlog.add(address(piece), fingerprint(piece), piece)
    backlog.finish()


@pytest.mark.parametrize("has_threads", [True, False])
def test_every_chunk_is_written_in_order(tmp_path, monkeypatch, has_threads):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    table = {}
    with PackWriter(str(tmp_path), table.update) as packs:
        add_all(Backlog(packs))
    with PackReader.of(str(tmp_path)) as reader:
        assert list(map(reader.read, table.values())) == PIECES


@pytest.mark.parametrize("fails_at", [0, 5, len(PIECES) - 1])
def test_one_write_that_fails_fails_the_save(tmp_path, fails_at):
    class Filling(PackWriter):
        def add(self, chunk, fingerprint, data):
            if data is PIECES[fails_at]:
                raise OSError(errno.ENOSPC, "full")
            super().add(chunk, fingerprint, data)

    with Filling(str(tmp_path)) as packs, pytest.raises(OSError, match="full"):
        add_all(Backlog(packs))
