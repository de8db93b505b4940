import random
import struct

import numpy as np
import pytest

from fabric_kernel.common.chunks import coding, holdings, zstd
from fabric_kernel.common.chunks.pieces import LARGEST, SMALLEST, cut
from fabric_kernel.common.wire.frames import ProtocolError

RANDOM = np.random.default_rng(0)
COUNT = 60_000
# Each with the share of its size that its coding must not exceed.
DATA = {
    "times": ((1_700_000_000 + RANDOM.integers(0, 3, COUNT).cumsum()) * 10**9, 0.1),
    "offsets": (RANDOM.integers(0, 16, COUNT).cumsum().astype("i4"), 0.17),
    "small counts": (RANDOM.integers(0, 4, COUNT), 0.05),
    "prices": (RANDOM.gamma(2, 2, COUNT).round(2), 0.33),
    "weights": (RANDOM.normal(0, 1, 2 * COUNT).astype("f4"), 0.9),
    "steps that overflow": (np.r_[np.arange(COUNT) * 7**15, -(2**63), 2**63 - 1], 1.0),
    "noise": (RANDOM.integers(0, 256, 8 * COUNT, dtype="u1"), 1.001),
    "words": (
        np.frombuffer("".join(RANDOM.choice(["red,", "green,", "blue\n"], COUNT)).encode(), "u1"),
        0.15,
    ),
}


@pytest.mark.parametrize("has_zstd", [True, False])
@pytest.mark.parametrize("name", DATA)
def test_data_shrinks_and_comes_back_wherever_the_block_begins(name, has_zstd):
    values, share = DATA[name]
    for offset in (0, 3):
        data = values.tobytes()[offset:]
        block = coding.encode(data, offset, zstd.find() if has_zstd else None)
        assert coding.decode(block, len(data)) == data
        assert len(block) <= share * len(data) * (1 if has_zstd else 1.3)


def test_the_system_library_and_the_module_read_each_other():
    kind, name = zstd.SOURCES[-1]
    data, both = b"abc" * 9999, (kind(name), zstd.find())
    for writer, reader in (both, both[::-1]):
        assert reader.decompress(writer.compress(data, 3), len(data)) == data
        assert len(reader.decompress(writer.compress(data, 3), 10)) <= 10
        assert reader.decompress(b"not zstd", 10) == b""


@pytest.mark.parametrize("has_zstd", [True, False])
def test_no_block_gives_more_than_its_limit_or_any_other_error(has_zstd):
    block = coding.encode(DATA["times"][0].tobytes(), 0, zstd.find() if has_zstd else None)
    with pytest.raises(ProtocolError):
        coding.decode(block, 8 * COUNT - 1)
    chance, refused = random.Random(1), 0
    for _ in range(200):
        damaged = bytearray(block[: chance.choice([3, 8, 50, len(block)])])
        damaged[chance.randrange(min(12, len(damaged)))] = chance.choice([0, 1, 2, 4, 255])
        try:
            assert len(coding.decode(damaged, 8 * COUNT)) <= 8 * COUNT
        except ProtocolError:
            refused += 1
    assert refused > 150


@pytest.mark.parametrize("name", ["times", "small counts", "noise", "words"])
def test_an_insertion_changes_one_piece_however_the_stream_is_read(name):
    data = DATA[name][0].tobytes()
    pieces = list(cut([data]))
    assert b"".join(pieces) == data and all(SMALLEST <= len(piece) < LARGEST for piece in pieces[:-1])
    assert list(cut(data[at : at + 9999] for at in range(0, len(data), 9999))) == pieces
    assert list(cut([b"a title\n", data]))[1:] == pieces[1:]


def test_holdings_outlive_their_process_within_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(holdings, "MAX_PIECES", 100)
    journal = tmp_path / "journal"
    for start in range(0, 1000, 50):
        held = holdings.Holdings(str(journal))
        for number in range(start, start + 50):
            held.note(struct.pack("<2Q", number, 0), ("file", number))
        held.save()
        with journal.open("ab") as file:
            file.write(b'\n{"cut short": [[1')
    held = holdings.Holdings(str(journal))
    assert [held.find(struct.pack("<2Q", number, 0)) for number in (5, 950)] == [None, ("file", 950)]
    assert journal.stat().st_size < 300 * 30
