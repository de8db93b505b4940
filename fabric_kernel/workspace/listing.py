"""An entry of a folder in a sandbox."""

from __future__ import annotations

from datetime import UTC, datetime

from fabric_kernel.common.requests.files import Entry

_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class FileInfo(str):
    """A name, which also tells of the file. A link is described by what it leads to, if that exists."""

    size: int
    """In bytes; 0 for a folder."""
    modified: datetime
    is_dir: bool

    @classmethod
    def of(cls, entry: Entry) -> FileInfo:
        info = cls(entry["name"])
        info.size, info.is_dir = entry["size"], entry["is_dir"]
        info.modified = datetime.fromtimestamp(min(max(0, entry["modified"]), _LATEST), UTC)
        return info

    @property
    def name(self) -> str:
        return str(self)
