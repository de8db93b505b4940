"""What recent cells gave, kept for a page that was not there to see it. Messages stay unparsed."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

MAX_CELLS = 1000
MAX_TOTAL = 64 << 20
# Jupyter's server drops printed text beyond 3 MB in three seconds.
FIRST_TEXT, LAST_TEXT = 256 << 10, 2 << 20
MAX_DISPLAYS, MAX_DISPLAY_BYTES = 1000, 16 << 20

_DISPLAYS = ("display_data", "execute_result", "error")
_OVERHEAD = 100
_DISPLAY_ID = re.compile(rb'"display_id": ?("[^"]*")')
_CAPTURE = re.compile(rb'"state": ?\{"msg_id": ?"([^"]*)"')
_TEXT_BEGINS = re.compile(rb'"text": ?"')
LEFT_OUT = "left out"
"""The kind of the entry that stands where there was more than is kept."""


@dataclass(slots=True, eq=False)
class Entry:
    place: int
    kind: str
    content: bytes = b"{}"
    display_id: bytes | None = None
    is_in_widget: bool = False

    @property
    def size(self) -> int:
        return len(self.content) + _OVERHEAD


class _Newest:
    """Entries in order, without the oldest once there are too many."""

    def __init__(self, max_bytes: int, max_count: int | None = None) -> None:
        self.entries: deque[Entry] = deque()
        self.size = 0
        self.gap: Entry | None = None
        self._max_bytes, self._max_count = max_bytes, max_count

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.size += entry.size
        self.trim()

    def trim(self) -> None:
        while self.size > self._max_bytes or (self._max_count and len(self.entries) > self._max_count):
            oldest = self.entries.popleft()
            self.size -= oldest.size
            self.gap = Entry(oldest.place, LEFT_OUT)

    def clear(self, *, only_widgets: bool) -> None:
        if only_widgets:  # Only the newest, or an animation would search all of it for each frame.
            while self.entries and self.entries[-1].is_in_widget:
                self.size -= self.entries.pop().size
        else:
            self.entries, self.size, self.gap = deque(), 0, None

    def after(self, place: int) -> list[Entry]:
        newer = list(itertools.takewhile(lambda entry: entry.place > place, reversed(self.entries)))
        return ([self.gap] if self.gap and self.gap.place > place else []) + newer[::-1]


class CellOutput:
    """Text and displays have limits of their own, so that a flood of prints displaces no chart."""

    def __init__(self, number: int, code: str, *, is_main: bool) -> None:
        self.number, self.ended = number, asyncio.Event()
        self.is_main = is_main
        """False for a cell of a subshell."""
        self.commands = code if "%fabric" in code else ""
        """Its code, if there may be a command in it."""
        self._first_text, self._last_text = _Newest(FIRST_TEXT), _Newest(LAST_TEXT)
        self._displays = _Newest(MAX_DISPLAY_BYTES, MAX_DISPLAYS)
        self._places = itertools.count(1)
        self._cleared: Entry | None = None
        self._clears_at_next = self._is_in_widget = False

    @property
    def size(self) -> int:
        return self._first_text.size + self._last_text.size + self._displays.size

    def after(self, place: int) -> Iterator[Entry]:
        """What came later than the entry at `place`. From 0, that is all."""
        if self._cleared and 0 < place < self._cleared.place:
            yield self._cleared
        parts = [each.after(place) for each in (self._first_text, self._last_text, self._displays)]
        yield from heapq.merge(*parts, key=lambda entry: entry.place)

    def add(self, kind: str, content: bytes) -> None:
        if kind == "comm_msg":
            if capture := _CAPTURE.search(content[:300]):  # An `Output` widget takes what follows.
                self._is_in_widget, self._clears_at_next = bool(capture[1]), False
        elif kind == "clear_output":
            self._clears_at_next = True
            if b"true" not in bytes(content[:100]):
                self._clear()
        elif kind == "stream" or kind in _DISPLAYS:
            if self._clears_at_next:
                self._clear()
            if kind == "stream":
                self._add_text(content)
            else:
                self._displays.add(self._display(next(self._places), kind, content))

    def update(self, display_id: bytes, content: bytes) -> bool:
        """Returns whether that display is this cell's."""
        found = [entry for entry in self._displays.entries if entry.display_id == display_id]
        for entry in found:
            newer = self._display(entry.place, "display_data", content)
            self._displays.size += newer.size - entry.size
            entry.kind, entry.content = newer.kind, newer.content
        self._displays.trim()
        return bool(found)

    def _display(self, place: int, kind: str, content: bytes) -> Entry:
        if len(content) + _OVERHEAD > MAX_DISPLAY_BYTES:
            return Entry(place, LEFT_OUT, b"{}", _display_id(content), self._is_in_widget)
        return Entry(place, kind, bytes(content), _display_id(content), self._is_in_widget)

    def _add_text(self, content: bytes) -> None:
        if len(content) + _OVERHEAD > LAST_TEXT:
            first, last = _ends_of(content)
            self._add_text(first)
            self._last_text.clear(only_widgets=False)
            self._last_text.gap = Entry(next(self._places), LEFT_OUT)
            content = last
        entry = Entry(next(self._places), "stream", bytes(content), None, self._is_in_widget)
        is_early = not (self._last_text.entries or self._last_text.gap)
        fits = self._first_text.size + entry.size <= FIRST_TEXT
        (self._first_text if is_early and fits else self._last_text).add(entry)

    def _clear(self) -> None:
        self._clears_at_next = False
        for each in (self._first_text, self._last_text, self._displays):
            each.clear(only_widgets=self._is_in_widget)
        if not self._is_in_widget:
            self._cleared = Entry(next(self._places), "clear_output", b'{"wait": true}')


class Outputs:
    def __init__(self) -> None:
        self._cells: dict[str, CellOutput] = {}
        """By the id of their request, oldest first."""
        self._size = 0
        self.current: CellOutput | None = None
        """The cell whose turn it is, or was last."""

    def newest_first(self) -> list[CellOutput]:
        return list(reversed(self._cells.values()))

    def begin(self, request: str, number: int, code: str, *, is_main: bool = True) -> CellOutput:
        self._forget(request)
        cell = self._cells[request] = CellOutput(number, code, is_main=is_main)
        if is_main:
            self.current = cell
        self._trim()
        return cell

    def add(self, request: str, kind: str, content: bytes) -> None:
        """Takes any message for the page."""
        if kind == "update_display_data":
            if display_id := _display_id(content):
                for cell in reversed(self._cells.values()):
                    before, is_there = cell.size, cell.update(display_id, content)
                    self._size += cell.size - before
                    if is_there:
                        break
        elif owner := self._cells.get(request):
            before = owner.size
            owner.add(kind, content)
            self._size += owner.size - before
        self._trim()

    def forget(self, cell: CellOutput) -> None:
        self._forget(next((request for request, each in self._cells.items() if each is cell), ""))

    def _forget(self, request: str) -> None:
        if cell := self._cells.pop(request, None):
            self._size -= cell.size

    def _trim(self) -> None:
        while self._size > MAX_TOTAL or len(self._cells) > MAX_CELLS:
            self._forget(next(request for request, cell in self._cells.items() if cell is not self.current))


def _display_id(content: bytes) -> bytes | None:
    """It comes after the data."""
    found = _DISPLAY_ID.findall(content[-500:])
    return bytes(found[-1]) if found else None


def _ends_of(stream: bytes) -> tuple[bytes, bytes]:
    """Two messages, with the start and the end of this one's text. It may be too large to parse in time."""
    begins = _TEXT_BEGINS.search(stream[:100])
    if begins is None:
        return (nothing := json.dumps({"name": "stdout", "text": ""}).encode()), nothing
    # Neither may be cut within an escape.
    start = bytes(stream[: FIRST_TEXT // 2])
    start = (start[:-6] + start[-6:].partition(b"\\")[0]).rstrip(b"\\")
    end = bytes(stream[1000 - LAST_TEXT :]).lstrip(b'\\"') or b'"}'
    return start + b'"}', bytes(stream[: begins.end()]) + end
