"""Reads small text files as people's editors and shells save them."""

from __future__ import annotations

import codecs
import stat
from pathlib import Path

from fabric_kernel.errors import ConfigError

MAX_BYTES = 1024 * 1024

# UTF-32 comes first: its little-endian mark begins like UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with `\\n` line ends and no byte order mark. Raises only `ConfigError`."""
    try:
        # Opening a named pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ConfigError(f"{path} is not a regular file. Replace it with a text file.")
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}. Check it and its permissions.") from error
    if len(data) > max_bytes:
        raise ConfigError(f"{path} is over the limit of {max_bytes // 1024} KB. Shorten it.")
    text = _decode(data)
    if text is None or "\0" in text:
        raise ConfigError(f"{path} is not text, or mixes encodings. Save it as UTF-8.")
    # Files that were joined have marks in the middle, and DOS tools end a file with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str | None:
    for encoding in _likely_encodings(data):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return (encoding,)
    # In UTF-16 every ASCII character has a zero byte, always on the same side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) * 8 > len(data):
        return ("utf-16-le" if odd > even else "utf-16-be",)
    return ("utf-8", "cp1252")
