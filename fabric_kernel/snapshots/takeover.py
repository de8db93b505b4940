"""Packs that the store took over from a local sandbox, by a hard link.

The sandbox can still write to such a file, through its own link or a descriptor that it kept or passed
on. So the pack's name marks it for good: its chunks never count as verified, and its table is only a claim.
"""

from __future__ import annotations

import os
import stat
from pathlib import Path

from fabric_kernel.common.chunks.addresses import NO_FINGERPRINT, address
from fabric_kernel.common.chunks.packs import DRAFT_SUFFIX, SUFFIX, PackReader, Table, read_table

_TAKEN_OVER = f".shared{SUFFIX}"
_MAX_ROWS = 1 << 16


def is_taken_over(pack: str) -> bool:
    return pack.endswith(_TAKEN_OVER)


def link_in(staging: int, staged: str, packs: str) -> str | None:
    """Returns the pack's name in the store, or None if it has to be copied instead."""
    pack = os.urandom(12).hex() + _TAKEN_OVER
    draft = Path(packs, pack + DRAFT_SUFFIX)
    try:
        os.link(staged, draft, src_dir_fd=staging, follow_symlinks=False)
        status = draft.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.getuid():
            return None
        os.utime(draft)  # Or it might be taken for a stray before it is in the index.
        draft.rename(draft.with_name(pack))
    except (OSError, NotImplementedError):
        return None
    finally:
        draft.unlink(missing_ok=True)
    return pack


def true_rows(packs: str, pack: str) -> Table:
    """The part of its table that holds now. A false row could hide another sandbox's chunk."""
    with PackReader.of(packs) as reader:
        return {
            chunk: location._replace(fingerprint=NO_FINGERPRINT)
            for chunk, location in read_table(packs, pack, _MAX_ROWS).items()
            if address(reader.read(location)) == chunk
        }
