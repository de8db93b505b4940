"""The manual's pages, and the code in them."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    """The fenced blocks in these languages, or in any."""
    found = _FENCED.findall(page.read_text())
    return [code for language, code in found if language in languages or not languages]


def prose(page):
    return _FENCED.sub("", page.read_text())


def spans(page):
    return [" ".join(span.replace(r"\|", "|").split()) for span in re.findall(r"`([^`]+)`", prose(page))]
