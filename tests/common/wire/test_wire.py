"""Seeded fuzzing of the frame reader and the session."""

import contextlib
import random

import pytest

from fabric_kernel.common.wire import frames
from fabric_kernel.common.wire.channel import WINDOW, Channel
from fabric_kernel.common.wire.frames import HEADER, Frame, FrameReader, ProtocolError
from fabric_kernel.common.wire.session import Session
from fabric_kernel.sandbox.messages import Message

SIZES = (0, 1, 40, 5000, frames.MAX_PAYLOAD - 1, frames.MAX_PAYLOAD, frames.MAX_PAYLOAD + 1, 3 << 19)


def encode(frame):
    return HEADER.pack(*frame[:4], len(frame.payload)) + frame.payload


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice((0, 1, 1, 1, 9))] = rng.randbytes(rng.choice((0, 1, 1, 1, 9)))
    return bytes(data)


class Pair:
    """A host and an agent, and the bytes that are under way between them."""

    def __init__(self):
        self.opened = {}
        self.host = Session()
        self.agent = Session(lambda channel, name: self.opened.update({name: channel}), lambda channel: None)
        self.wires = {(self.host, self.agent): bytearray(), (self.agent, self.host): bytearray()}

    def move(self, way, size):
        (sender, receiver), wire = way, self.wires[way]
        wire += sender.take(size)
        piece, wire[:size] = bytes(wire[:size]), b""
        receiver.feed(piece)
        return piece

    def settle(self):
        while any([self.move(way, 1 << 20) for way in self.wires]):  # noqa: C419
            pass

    def reconnect(self):
        for (sender, receiver), wire in self.wires.items():
            wire.clear()
            sender.resume(receiver.received)


@pytest.mark.parametrize("seed", range(12))
def test_every_message_arrives_once_and_in_order_over_connections_that_drop(seed):
    rng, pair = random.Random(seed), Pair()
    channels = [pair.host.open(name, Channel) for name in "abc"]
    pair.settle()
    ends = [*channels, *pair.opened.values()]
    sent, received = [[] for _ in ends], [[] for _ in ends]
    for index, end in enumerate(ends):
        end.listen(received[(index + 3) % 6].append)
    noise = rng.randbytes(2 << 20)
    for _ in range(600):
        if (dice := rng.random()) < 0.25:
            index, start = rng.randrange(6), rng.randrange(1000)
            sent[index].append(noise[start : start + rng.choice(SIZES)])
            ends[index].send_nowait(sent[index][-1])
        elif dice < 0.32:
            pair.reconnect()
        else:
            pair.move(rng.choice(list(pair.wires)), rng.choice((1, HEADER.size, 999, 70_000, 900_000)))
    pair.settle()
    assert received == sent


def test_a_short_message_overtakes_a_transfer_that_nobody_reads():
    pair, heard = Pair(), []
    bulk, urgent = pair.host.open("bulk", Channel), pair.host.open("urgent", Channel)
    pair.settle()
    pair.opened["urgent"].listen(heard.append)
    for _ in range(3 * WINDOW >> 20):
        bulk.send_nowait(bytes(1 << 20))
    pair.settle()
    urgent.send_nowait(b"stop")
    pair.settle()
    assert heard == [b"stop"] and bulk.congested


def test_a_sender_that_ignores_flow_control_is_refused():
    host = Session()
    channel = host.open("quiet", Channel)
    with pytest.raises(ProtocolError, match="more data than"):
        for number in range(1, 2 + WINDOW // frames.MAX_PAYLOAD):
            host.feed(encode(Frame(frames.MESSAGE, channel.number, number, 0, bytes(frames.MAX_PAYLOAD))))


def test_frames_are_the_same_however_the_bytes_are_cut():
    rng = random.Random(0)
    for _ in range(200):
        wanted = [Frame(rng.randint(1, 9), n, n, n, rng.randbytes(rng.randrange(80))) for n in range(8)]
        data, reader = b"".join(map(encode, wanted)), FrameReader()
        cuts = [0, *sorted(rng.randrange(len(data)) for _ in range(12)), len(data)]
        pieces = (data[start:end] for start, end in zip(cuts, cuts[1:], strict=False))  # noqa: RUF007
        assert [frame for piece in pieces for frame in reader.feed(piece)] == wanted


def test_damaged_bytes_raise_nothing_but_a_protocol_error():
    rng, refused = random.Random(0), 0
    message = Message.new("iopub", "stream", {"text": "hello"}, {"msg_id": "1"}).pack()
    kinds = [(frames.MESSAGE, message), (frames.CREDIT, bytes(4)), (frames.FINISH, b"")]
    kinds.append((frames.RESULT, b'{"error": "no", "kind": "usage"}'))
    for _ in range(5000):
        host = Session()
        host.open("kernel", Channel).listen(lambda data: Message.from_parts(frames.unpack(data)).read())
        host.take(1000)
        good = [Frame(kind, 1, number, 1, payload) for number, (kind, payload) in enumerate(kinds, 1)]
        at = rng.randrange(len(good))
        inside = [*good[:at], good[at]._replace(payload=mutate(rng, good[at].payload)), *good[at + 1 :]]
        data = rng.choice([mutate(rng, b"".join(map(encode, good))), b"".join(map(encode, inside))])
        refused += 1
        with contextlib.suppress(ProtocolError):
            host.feed(data)
            refused -= 1
    assert 1000 < refused < 5000
