"""What `upload` and `download` copy, and where to. Both ends follow the same table (docs/workspace.md)."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.files.sender import Source
from fabric_kernel.common.files.stamps import Filter, walk
from fabric_kernel.common.files.tree import Tree


def is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def names_a_folder(text: str) -> bool:
    return text.endswith(("/", os.sep)) or os.path.basename(text) in (".", "..")


def means_contents(source: str) -> bool:
    """`.` and `data/.` stand for what a folder holds."""
    return os.path.basename(source.rstrip("/" + os.sep)) in ("", ".", "..", "~")


def find(source: str, folder: str, where: str) -> tuple[list[str], bool]:
    """The absolute paths that `source` names, and whether it is a glob. A name that exists is never one."""
    source = os.path.expanduser(source)
    literal = os.path.join(folder, source)
    if os.path.exists(literal):
        return [os.path.abspath(literal)], False
    if is_glob(source):
        matches = glob.glob(source, root_dir=folder, recursive=True)
        paths = {os.path.abspath(os.path.join(folder, match)) for match in matches}
        # `**` also matches what is inside the folders that it matches.
        if tops := sorted(path for path in paths if os.path.dirname(path) not in paths):
            return tops, True
        raise AgentError(f"Nothing matches '{source}' {where}. The search started in {folder}.", "not-found")
    raise missing(source, literal, where)


def missing(typed: str, path: str, where: str) -> AgentError:
    import difflib

    folder, name = os.path.split(os.path.abspath(path))
    names = []
    with contextlib.suppress(OSError):
        names = os.listdir(folder)[:5000]
    near = difflib.get_close_matches(name[:200], names, n=1)
    fix = f"Did you mean '{near[0]}'?" if near else f"Fabric looked in {folder}."
    return AgentError(f"There is no '{typed}' {where}. {fix}", "not-found")


def name_each(paths: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for path in paths:
        if (other := named.setdefault(os.path.basename(path), path)) != path:
            raise AgentError(f"{other} and {path} have the same name. Copy their folders instead.", "usage")
    return named


def choose_place(destination: str | None, folder: str, single: bool, file: bool) -> tuple[str, str | None]:
    """The folder to copy into, and the new name of a `single` source, if it gets one.

    Only a `file` may take the place of one.
    """
    path = os.path.abspath(os.path.join(folder, os.path.expanduser(destination or ".")))
    if os.path.isdir(path):
        return path, None
    if single and not names_a_folder(destination or ".") and (file or not os.path.lexists(path)):
        return os.path.split(path)
    if os.path.lexists(path):
        raise AgentError(f"'{destination}' is a file. Name a folder to copy into.", "usage")
    return path, None


def sources(tree: Tree, path: str, name: str, include: Filter) -> Iterator[Source]:
    """`path` and all below it, under `name`. An empty `name` leaves out the folder itself."""
    if name:
        yield Source(tree, path, name)
    if not path or ((stamp := tree.stamp(path)) and stamp.is_folder):
        cut = len(path) + bool(path)
        for inner, stamp in walk(tree.root, include, path):
            yield Source(tree, inner, f"{name}/{inner[cut:]}" if name else inner[cut:], None, path, stamp)


def sources_anywhere(path: str, name: str) -> Iterator[Source]:
    """Like `sources`, for a path that the user named: if it is itself a link, it is followed."""
    real = os.path.realpath(path)
    folder, inner = (real, "") if real == os.path.dirname(real) else os.path.split(real)
    with Tree(folder) as tree:
        yield from sources(tree, inner, name, lambda path, is_folder: True)
