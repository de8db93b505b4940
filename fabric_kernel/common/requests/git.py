"""A remote mirror of the project's git repository: commits, tags and the index, but no file's contents."""

from typing import TypedDict

from fabric_kernel.common.requests.declarations import Request


class Outline(TypedDict):
    """What a mirror needs besides objects and the index."""

    head: str
    """As in the file HEAD: a commit's id, or `ref: ` and a branch."""
    refs: dict[str, str]
    shallow: list[str]
    """The commits whose parents are left out."""
    settings: list[tuple[str, str]]
    excludes: str
    attributes: str
    changed: dict[str, str]
    """By path, git's letter for each file that differs from the index at home."""


@Request
def mirrored() -> str | None:
    """The digest of the last `mirror`, or "". None where git is missing, or the `.git` is not Fabric's."""


@Request
def mirror(*, outline: Outline, digest: str) -> None:
    """The compressed output of `git ls-files -sz` follows, and then a pack of objects."""
