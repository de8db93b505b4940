"""zstd, from wherever this Python can get it. The host always can; a sandbox may not."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from fabric_kernel.common.chunks.addresses import Data


class Compressor(Protocol):
    def compress(self, data: Data, level: int) -> bytes: ...

    def decompress(self, data: Data, size: int) -> bytes:
        """At most `size` bytes, and fewer if the data is damaged."""


class _Module:
    def __init__(self, name: str) -> None:
        self._module: Any = importlib.import_module(name)

    def compress(self, data: Data, level: int) -> bytes:
        return self._module.compress(data, level)

    def decompress(self, data: Data, size: int) -> bytes:
        try:
            return self._module.ZstdDecompressor().decompress(data, size)
        except self._module.ZstdError:
            return b""


class _SystemLibrary:
    """Nearly every Linux has it, since its package manager needs it."""

    def __init__(self, name: str) -> None:
        import ctypes

        library, size, pointer = ctypes.CDLL(name), ctypes.c_size_t, ctypes.c_char_p
        self._buffer = ctypes.create_string_buffer
        self._compress, self._decompress = library.ZSTD_compress, library.ZSTD_decompress
        self._compress.argtypes = [pointer, size, pointer, size, ctypes.c_int]
        self._decompress.argtypes = [pointer, size, pointer, size]
        self._compress.restype = self._decompress.restype = ctypes.c_ssize_t

    def compress(self, data: Data, level: int) -> bytes:
        room = self._buffer(len(data) + len(data) // 128 + 512)
        if (size := self._compress(room, len(room), bytes(data), len(data), level)) < 0:
            raise MemoryError
        return bytes(memoryview(room)[:size])

    def decompress(self, data: Data, size: int) -> bytes:
        room = self._buffer(size)
        return bytes(memoryview(room)[: max(0, self._decompress(room, size, bytes(data), len(data)))])


SOURCES = ((_Module, "compression.zstd"), (_Module, "backports.zstd"), (_SystemLibrary, "libzstd.so.1"))


@functools.cache
def find() -> Compressor | None:
    for kind, name in SOURCES:
        try:
            return kind(name)
        except (ImportError, OSError):
            continue
    return None
