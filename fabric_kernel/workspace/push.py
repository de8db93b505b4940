"""Sends files to the agent, and reads what became of them."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from typing import Any

from fabric_kernel.common.files.receiver import Outcome
from fabric_kernel.common.files.sender import Sender, Source
from fabric_kernel.common.files.stamps import malformed, parse_stamp
from fabric_kernel.common.files.tree import check_path
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.errors import FabricError


async def send_all(channel: Channel, sender: Sender, sources: Iterable[Source]) -> None:
    """If the agent fails, its answers so far can still be read, and the error comes after them."""
    try:
        await sender.send(channel, sources)
    except FabricError:
        return
    channel.finish()


async def outcomes(channel: Channel) -> AsyncIterator[list[Outcome]]:
    while (batch := await channel.receive_json()) is not None:
        if type(batch) is not list:
            raise malformed("an answer")
        yield [_parse(answer) for answer in batch]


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
