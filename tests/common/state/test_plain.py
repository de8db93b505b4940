import collections
import datetime
import decimal
import fractions
import json
import pickle
import random
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.state.plain import MAGIC, dump_plain, load_plain

NOON = datetime.datetime(2024, 3, 31, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"))
FRAME = pd.DataFrame(
    {
        "x": [1.5, np.nan],
        "text": ["é", None],
        "mixed": [[1], "a"],
        "n": pd.array([1, None], dtype="Int64"),
        "kind": pd.Categorical(["b", "a"], ["b", "a"], ordered=True),
        "at": pd.date_range(NOON, periods=2),
        "month": pd.period_range("2024", periods=2, freq="M"),
        "bin": pd.cut([1, 2], 2),
    },
    pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["k", None]),
)
VALUES = [
    *(None, True, -(7**99), float("-inf"), 1j, "é\ud800", b"\n", bytearray(2), range(3), {1: (2, [3])}, {4}),
    *(
        NOON,
        NOON.date(),
        NOON.time(),
        datetime.timedelta(1, 2),
        decimal.Decimal("1.10"),
        fractions.Fraction(1, 3),
    ),
    *(
        collections.Counter("aab"),
        np.float32(2),
        np.str_("a"),
        np.arange(6).reshape(2, 3).T,
        np.empty((0, 2)),
    ),
    *(np.array(["2024"], "M8[D]"), np.array([(1, "a")], "i2,U2"), np.array([[1], None], object), pd.NaT),
    *(
        pd.Timestamp(NOON),
        pd.Timedelta(5),
        pd.DataFrame(),
        pd.Series([1, 2], pd.date_range("2024", periods=2), name="s"),
    ),
    pl.DataFrame({"a": [1, None], "b": [[1.0], []], "c": [NOON, None], "d": [{"x": "y"}, None]}),
    pl.Series("kind", ["a"], pl.Enum(["b", "a"])),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_plain_values_come_back_the_same(value):
    copy = load_plain(dump_plain(value))
    assert type(copy) is type(value) and repr(copy) == repr(value)


def test_frames_keep_their_types():
    pd.testing.assert_frame_equal(load_plain(dump_plain(FRAME)), FRAME)


def test_anything_else_is_refused_by_its_type():
    loop = []
    loop.append(loop)
    for value, words in (
        ([print], "builtin_function"),
        (np.array([object()]), "not plain data"),
        (loop, "itself"),
    ):
        with pytest.raises(AgentError, match=words):
            dump_plain(value)


def message(tree, buffer=b""):
    return MAGIC + json.dumps([tree, [len(buffer)]]).encode() + b"\n" + buffer


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(1),
        message(["builtins.eval", "1"]),
        message(["numpy.ndarray", "|O", ["builtins.list", 1], {"buffer": 0}], bytes(8)),
        message(["builtins.bytes", 10**12]),
        message(["builtins.list", {"buffer": 0}]),
        message(["collections.deque", ["builtins.range", 0, 10**12, 1], None]),
        message(["polars.DataType", "read_csv", "file"]),
        MAGIC + b"[" * 100_000 + b"\n",
    ],
    ids=lambda data: data[15:45].decode("ascii", "ignore"),
)
def test_crafted_messages_are_refused(data):
    with pytest.raises(AgentError, match="damaged"):
        load_plain(data)


def test_damage_anywhere_gives_a_value_or_our_own_error():
    rng, whole, refused = random.Random(0), dump_plain([FRAME, *VALUES]), 0
    for _ in range(100):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.choice(b'019"[],a')
        try:
            load_plain(bytes(data))
        except AgentError:
            refused += 1
    assert refused > 50
