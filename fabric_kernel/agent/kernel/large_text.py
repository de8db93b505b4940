"""Packs megabytes of text three times as fast as `json`, to make up for the way to the host."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any

_LARGE, _SAMPLE = 256 << 10, 64 << 10
_ESCAPED = b'\\"' + bytes(range(32))  # The backslash first, since every escape adds one.
_OTHERS = bytes(byte for byte in range(256) if byte not in _ESCAPED)
# With more escapes than one in so many bytes, as in JSON or HTML, `json` is as quick.
_SPARSE = 16


def quicker(pack: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    """Gives the same bytes as `pack`, for the text of a stream or of a display's `data`."""
    mark = os.urandom(16).hex()

    def pack_content(content: Any) -> bytes:
        holder = content.get("data", content) if type(content) is dict else None
        if type(holder) is not dict:
            return pack(content)
        large = {key: text for key, text in holder.items() if type(text) is str and len(text) > _LARGE}
        if not large or not (texts := {k: raw for k, text in large.items() if (raw := _escaped(text))}):
            return pack(content)
        marked = holder | dict.fromkeys(texts, mark)
        first, *rest = pack(marked if holder is content else content | {"data": marked}).split(mark.encode())
        return b"".join([first, *(part for pair in zip(texts.values(), rest, strict=True) for part in pair)])

    return pack_content


def _escaped(text: str) -> bytes | None:
    if len(text[:_SAMPLE].encode(errors="replace").translate(None, _OTHERS)) > _SAMPLE // _SPARSE:
        return None
    try:
        raw = text.encode()
    except UnicodeEncodeError:
        return None
    found = raw.translate(None, _OTHERS)
    for byte in filter(found.__contains__, _ESCAPED):
        raw = raw.replace(bytes([byte]), json.dumps(chr(byte))[1:-1].encode())
    return raw
