"""Sends files to the agent, and reads what became of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from fabric_kernel.common.files.receiver import Outcome
from fabric_kernel.common.files.sender import Sender, Source
from fabric_kernel.common.files.stamps import malformed, parse_stamp
from fabric_kernel.common.files.tree import check_path
from fabric_kernel.common.wire.channel import Channel, decode_json
from fabric_kernel.common.wire.frames import ProtocolError


async def push(
    channel: Channel, sender: Sender, sources: Iterable[Source], note: Callable[[list[Outcome]], None]
) -> None:
    """`note` hears of each file as it arrives, so that a failure or an interrupt loses none of those."""

    def on_reply(message: bytes) -> None:
        try:
            batch = decode_json(message)
        except ProtocolError:
            batch = None
        if type(batch) is not list:
            raise malformed("an answer")
        note([_parse(answer) for answer in batch])

    await sender.send(channel, sources, on_reply)
    channel.finish()
    async for message in channel:
        on_reply(message)


def _parse(answer: Any) -> Outcome:
    if type(answer) is not list or len(answer) != 4:
        raise malformed("an answer")
    path, stamp, problem, conflict = answer
    return Outcome(
        check_path(path),
        parse_stamp(stamp),
        None if problem is None else str(problem)[:200],
        None if conflict is None else check_path(conflict),
    )
