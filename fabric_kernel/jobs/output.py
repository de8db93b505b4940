"""This computer's copy of a job's output."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fabric_kernel.common.requests import job as job_requests
from fabric_kernel.common.requests.job import MAX_OUTPUT, End
from fabric_kernel.jobs.record import Job
from fabric_kernel.sandbox.live import LiveSandbox

_DISPLAYS = ("display_data", "update_display_data", "execute_result")
_WIDGET = "application/vnd.jupyter.widget-view+json"
_JOINED = 1 << 18
_TAIL = 1 << 14


class Output(NamedTuple):
    kind: str
    """The type of a Jupyter message."""
    content: dict[str, Any]


async def fetch_output(job: Job, sandbox: LiveSandbox, *, follow: bool) -> End | None:
    """Bring the copy up to date. Each byte has one place, so several processes may do that at once."""
    descriptor = os.open(job.folder / "output", os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
    with (
        open(descriptor, "r+b", buffering=0) as copy,
        sandbox.channel(job_requests.read, offset=copy.seek(0, os.SEEK_END), follow=follow) as channel,
    ):
        async for piece in channel:
            while piece and copy.tell() < MAX_OUTPUT:
                piece = piece[copy.write(piece) :]
        return await channel.result()


class OutputReader:
    """Each call of `new` goes on where the last one stopped."""

    def __init__(self, job: Job, offset: int = 0) -> None:
        self._path, self._offset = job.folder / "output", offset

    def new(self) -> Iterator[Output]:
        return joined(self._outputs())

    def _outputs(self) -> Iterator[Output]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                if output := _decode(line):
                    yield output


def joined(outputs: Iterable[Output]) -> Iterator[Output]:
    """Prints that follow each other become one, since Jupyter drops messages that come too fast."""
    name, size = "", 0
    texts: list[str] = []
    for output in outputs:
        is_stream = output.kind == "stream"
        if texts and not (is_stream and output.content["name"] == name and size < _JOINED):
            yield Output("stream", {"name": name, "text": "".join(texts)})
            texts, size = [], 0
        if is_stream:
            name, size = output.content["name"], size + len(output.content["text"])
            texts.append(output.content["text"])
        else:
            yield output
    if texts:
        yield Output("stream", {"name": name, "text": "".join(texts)})


def last_line(job: Job) -> str:
    """The last line that it printed, if that was among its last outputs."""
    try:
        reader = OutputReader(job, max(0, (job.folder / "output").stat().st_size - _TAIL))
    except FileNotFoundError:
        return ""
    printed = "".join(output.content["text"] for output in reader.new() if output.kind == "stream")
    return "".join(printed.strip().splitlines()[-1:])


def _decode(line: bytes) -> Output | None:
    try:
        kind, content = json.loads(line.decode(errors="replace"))
    except (ValueError, TypeError, RecursionError):
        return None
    if (output := checked(kind, content)) and output.kind in _DISPLAYS:
        output.content["data"].pop(_WIDGET, None)  # Its kernel is not there to answer.
    return output


def checked(kind: Any, content: Any) -> Output | None:
    """A message as it is shown again. A sandbox wrote it, so it may be anything."""
    match kind, content:
        case ("stream", {"name": "stdout" | "stderr", "text": str()}) | ("clear_output", dict()):
            return Output(kind, content)
        case "error", {"ename": str(), "evalue": str(), "traceback": list() as lines}:
            return Output(kind, content | {"traceback": list(map(str, lines))})
        case _, {"data": dict()} if kind in _DISPLAYS:
            shown = {key: content.get(key) or {} for key in ("data", "metadata", "transient")}
            return Output("display_data" if kind == "execute_result" else kind, shown)
    return None
