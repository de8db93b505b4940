"""Reads small text files as people's editors and shells save them."""

from __future__ import annotations

import math
import stat
from pathlib import Path

from fabric_kernel.errors import ConfigError

MAX_BYTES = 1024 * 1024

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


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
    from charset_normalizer import from_bytes  # Most starts read no file, and it takes 12 ms.

    # Keys look like noise, so no reading is refused for that. Windows-1252 fits almost any bytes.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    text = str(min(readings, key=lambda reading: reading.encoding == "cp1252", default="\0"))
    if "\0" in text:
        raise ConfigError(f"{path} is not text, or its encoding is not marked. Save it as UTF-8.")
    # Files that were joined have marks in the middle, and DOS tools end a file with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
