"""CSV readers and writers, on top of their files."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.recipes import Recipe, builder, reducer


class Lines:
    """Feeds a CSV reader, first with blank lines until its `line_num` is what it was."""

    def __init__(self, blanks: int, lines: Iterator[str]) -> None:
        self.blanks, self.lines = blanks, lines

    def __iter__(self) -> Lines:
        return self

    def __next__(self) -> str:
        if not self.blanks:
            return next(self.lines)
        self.blanks -= 1
        return ""


def describe_dialect(dialect: Any) -> dict[str, Any]:
    return {name: getattr(dialect, name) for name in dir(dialect) if name[0] != "_"}


@builder
def csv_reader(lines: Iterator[str], line_number: int, dialect: dict[str, Any]) -> Any:
    import csv

    reader = csv.reader(Lines(line_number, lines), **dialect)
    for _ in range(line_number):
        next(reader)
    return reader


@builder
def csv_writer(file: Any, dialect: dict[str, Any]) -> Any:
    import csv

    return csv.writer(file, **dialect)


@reducer("_csv.reader")
def _csv_reader(saving: Saving, reader: Any) -> Recipe:
    lines = next(held for held in gc.get_referents(reader) if hasattr(type(held), "__next__"))
    return Recipe(
        csv_reader,
        lines.lines if type(lines) is Lines else lines,
        reader.line_num,
        describe_dialect(reader.dialect),
    )


@reducer("_csv.writer")
def _csv_writer(saving: Saving, writer: Any) -> Recipe:
    write = next(held for held in gc.get_referents(writer) if hasattr(held, "__self__"))
    return Recipe(csv_writer, write.__self__, describe_dialect(writer.dialect))
