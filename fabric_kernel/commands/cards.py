"""A command's result for people: one description, rendered as text and as HTML."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

from fabric_kernel.reporter import printable

# Colours are the page's own, thinned, so that a card suits any theme.
_LINE = "1px solid rgba(128,128,128,.35)"
_CELL = (
    "text-align:left;vertical-align:baseline;padding:2px 16px 2px 0;background:none;border:0;max-width:none"
)


@dataclass
class Table:
    headings: Sequence[str] | None
    rows: Sequence[Sequence[str]]
    caption: str = ""


@dataclass
class Card:
    """All of it is plain text, in which `backticks` mark code."""

    title: str
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def bundle(self) -> dict[str, str]:
        return {"text/plain": self.text(), "text/html": self.html()}

    def text(self) -> str:
        lines = [self.title]
        for table in self._tables:
            lines += [table.caption] if table.caption else []
            lines += _aligned([table.headings, *table.rows] if table.headings else table.rows)
        return printable("\n".join([*lines, *self.notes]))

    def html(self) -> str:
        parts = [f'<div style="font-weight:600">{_inline(self.title)}</div>']
        parts += map(_html_table, self._tables)
        parts += [f'<div style="margin-top:4px;opacity:.8">{_inline(note)}</div>' for note in self.notes]
        style = f"display:inline-block;border:{_LINE};border-radius:6px;padding:8px 12px;line-height:1.5"
        # The classes keep MathJax from reading a pair of dollar signs as a formula.
        return (
            f'<div class="fabric-card tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'
        )

    @property
    def _tables(self) -> list[Table]:
        return [table for table in self.tables if table.rows]


def facts(**pairs: str | None) -> Table:
    """A row for each value that is not empty. Underscores in a name become spaces."""
    return Table(None, [(name.replace("_", " "), value) for name, value in pairs.items() if value])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _inline(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(printable(text)))


def _html_table(table: Table) -> str:
    def row(cells: Sequence[str], tag: str, first: str, rest: str) -> str:
        styles = [first, *[rest] * (len(cells) - 1)]
        pairs = zip(cells, styles, strict=True)
        inner = "".join(f'<{tag} style="{_CELL};{style}">{_inline(cell)}</{tag}>' for cell, style in pairs)
        return f'<tr style="background:none">{inner}</tr>'

    heading = f"border-bottom:{_LINE};font-weight:400;opacity:.7"
    is_of_facts = not table.headings and not table.rows[0][0].startswith("`")
    label = "white-space:nowrap;opacity:.7" if is_of_facts else "white-space:nowrap"
    rows = [row(table.headings, "th", heading, heading)] if table.headings else []
    rows += [row(cells, "td", label, "") for cells in table.rows]
    caption = (
        f'<div style="margin-top:6px;font-weight:600">{_inline(table.caption)}</div>' if table.caption else ""
    )
    style = "margin:4px 0 0;border:0;font-size:inherit;table-layout:auto"
    return f'{caption}<table style="{style}">{"".join(rows)}</table>'
