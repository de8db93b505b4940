"""The manual's pages, and the code in them."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.rglob("*.md"))]

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    """The fenced blocks in these languages, or in any."""
    found = _FENCED.findall(page.read_text())
    return [code for language, code in found if language in languages or not languages]


def prose(page):
    return _FENCED.sub("", page.read_text())


def spans_in(text):
    return [" ".join(span.replace(r"\|", "|").split()) for span in re.findall(r"`([^`]+)`", text)]


def spans(page):
    return spans_in(prose(page))


def rows(page, *headings):
    """Each row of the tables whose columns start with these headings, as the code spans of each cell."""
    start = re.escape(f"| {' | '.join(headings)} |")
    tables = re.findall(rf"^{start}.*\n.*\n((?:\|.*\n)+)", page.read_text(), re.MULTILINE)
    assert tables
    return [[*map(spans_in, line.split(" | "))] for line in "".join(tables).splitlines()]
