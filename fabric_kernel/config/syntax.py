"""One line of a `.fabric` file: its key and value, without comments and quotes."""

from __future__ import annotations

import re

from fabric_kernel.errors import UsageError

_CLOSING_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}
# Text pasted from a web page brings these along.
_INVISIBLE = "\u200b\u200e\u200f\u2060"
_KEY = re.compile(r"""["']?(\w[\w\s-]{0,60})["']?\s*([:：=]?)""")
# Quoted text is matched only to step over it. A quote inside a word, as in "it's", opens nothing.
_QUOTED_OR_COMMENT = re.compile(
    r"""(?<!\w)(?:"(?:[^"\\]|\\.)*+"|'[^']*+'(?!\w)|“[^“”]*+”|‘[^‘’]*+’)|\\.|(?P<comment>(?<=\s)\#)"""
)


def parse_line(line: str) -> tuple[str, str] | None:
    """The key, in lower case with `_` between words, and the value. None for a blank line or a comment."""
    is_indented, line = line[:1].isspace(), _trim(line)
    if line in ("", "---") or line.startswith("#"):
        return None
    if re.search(r"[\x00-\x08\x0b-\x1f\x7f]", line):
        raise UsageError("The line holds a control character, such as a terminal's colour code. Retype it.")
    match = _KEY.match(line)
    if match is None or match[2] in ("", "="):
        fix = "Put a colon after the key, or # before a comment."
        if is_indented or line.startswith("- "):
            fix = "A value takes one line, so for a list repeat the key."
        raise UsageError(f"This is not a `key: value` line. {fix}")
    key = re.sub(r"[\s-]+", "_", match[1].strip().lower())
    value = _unquote(_trim(_without_comment(line[match.end() :])))
    if key == "env" and "=" in value:
        name, _, content = value.partition("=")
        return key, f"{name.strip()}={_unquote(content.lstrip() if name[-1:].isspace() else content)}"
    # A shell would take a no-break space for part of a word.
    return key, value.replace("\xa0", " ")


def _trim(text: str) -> str:
    return text.strip().strip(_INVISIBLE).strip()


def _without_comment(value: str) -> str:
    comments = (match for match in _QUOTED_OR_COMMENT.finditer(value) if match["comment"])
    return next((value[: comment.start()] for comment in comments), value)


def _unquote(text: str) -> str:
    closing = _CLOSING_QUOTES.get(text[:1])
    return text[1:-1] if closing and len(text) > 1 and text.find(closing, 1) == len(text) - 1 else text
