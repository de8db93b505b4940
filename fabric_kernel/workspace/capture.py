"""Puts the host's files into the snapshot store."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar, cast

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE, address
from fabric_kernel.common.files.content import Content
from fabric_kernel.common.files.receiver import DISK_FULL
from fabric_kernel.common.files.sender import CREDENTIALS, OUTWARD, UNSTEADY, reason_of
from fabric_kernel.common.files.stamps import TOO_DEEP, Stamp, walk
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.snapshots import ChunkWriter, FileEntry, Manifest, Store
from fabric_kernel.workspace import limits, memory
from fabric_kernel.workspace.failures import explained
from fabric_kernel.workspace.reports import CapturedFiles, skipped
from fabric_kernel.workspace.workspace import Workspace

T = TypeVar("T")
MORE_FILES = "(more files)"
_MAX_NAMED = 200
_BRIEF_SIZE, _BRIEF_FILES = 2 * 1000**3, 50_000
_SMALL_BATCH = 1 << 20
_ASKED_AT_ONCE = 2000
_DATABASE_ATTEMPTS = 5
_LATEST_TIME = (1 << 63) - 1


class _Reader:
    def __init__(self, content: Content, check: Callable[[int], None]) -> None:
        self.size = 0
        self._content, self._check = content, check

    def read(self, count: int) -> bytes:
        data = self._content.read(count)
        self.size += len(data)
        self._check(len(data))
        return data


def _file_entry(path: str, stamp: Stamp, size: int, chunks: list[str]) -> FileEntry:
    modified = max(-_LATEST_TIME, min(stamp.modified, _LATEST_TIME))
    return FileEntry(path, "file", stamp.mode & 0o777, size, modified, chunks)


class Archivist:
    """One piece of work on the store and the workspace, done in a thread that can be interrupted."""

    def __init__(self, workspace: Workspace, store: Store) -> None:
        self.workspace, self.store, self.settings = workspace, store, workspace.settings
        self.open_files: set[str] = set()
        """Those read while open for writing. If they are mapped, they can change and keep their stamps."""
        self._stopped = threading.Event()
        self._bytes = 0
        self._small: dict[str, bytes] = {}
        self._small_size = 0

    @contextlib.contextmanager
    def writing(self) -> Iterator[ChunkWriter]:
        with self.store.writer() as writer:
            yield writer
            self._store_small(writer)

    async def run(self, work: Callable[[Tree], T], label: str = "") -> T:
        def job() -> T:
            with Tree(str(self.workspace.root)) as tree:
                return work(tree)

        async def show_progress() -> None:
            while label:
                await asyncio.sleep(0.25)
                self.workspace.reporter.progress(label, self._bytes)

        showing = asyncio.create_task(show_progress())
        try:
            return await in_thread(job, stop=self._stopped.set)
        finally:
            showing.cancel()

    def advance(self, size: int) -> None:
        self._bytes += size
        if self._stopped.is_set():
            raise RuntimeError("interrupted")  # Only unwinds the thread: the caller sees its cancellation.

    def entry(self, tree: Tree, writer: ChunkWriter, path: str, stamp: Stamp) -> tuple[FileEntry, Stamp]:
        """The path as it is now, and the stamp of that version."""
        if stamp.is_folder:
            return FileEntry(path, "folder", stamp.mode & 0o777), stamp
        if stamp.is_link:
            return FileEntry(path, "link", 0o777, target=tree.read_link(path)), stamp
        for _ in range(_DATABASE_ATTEMPTS):
            with Content(tree, path) as content:
                chunks, size = self._store(writer, content)
                if tree.writers.hold(content.file.fileno()):
                    self.open_files.add(path)
                if not content.is_database or content.is_steady():
                    return _file_entry(path, content.stamp, size, chunks), content.stamp
        raise OSError(0, UNSTEADY)

    def _store(self, writer: ChunkWriter, content: Content) -> tuple[list[str], int]:
        reader = _Reader(content, self.advance)
        if not (0 < content.size <= CHUNK_SIZE and (data := reader.read(content.size))):
            return writer.put_file(cast("IO[bytes]", reader)), reader.size
        self._small[chunk := address(data)] = data
        self._small_size += len(data)
        if self._small_size > _SMALL_BATCH:
            self._store_small(writer)
        return [chunk], reader.size

    def _store_small(self, writer: ChunkWriter) -> None:
        """Asking the store costs more than reading a small file, so it is asked about many at once."""
        for chunk in writer.reserve(list(self._small)):
            writer.accept(chunk, self._small[chunk])
        self._small, self._small_size = {}, 0

    def keep_safe(
        self,
        tree: Tree,
        paths: Iterable[str],
        why: str,
        is_output: Callable[[str, Stamp], bool] | None = None,
    ) -> tuple[str | None, dict[str, Stamp]]:
        """Put these files in a safety snapshot. Returns its id, and the versions that it holds.

        No limit evicts a version from the store unless `is_output` says that the user's code wrote it.
        """
        entries, stamps = [], {}
        with self.writing() as writer:
            for path in paths:
                try:
                    if (stamp := tree.stamp(path)) and not stamp.is_folder:
                        entry, stamps[path] = self.entry(tree, writer, path, stamp)
                        entries.append(entry)
                except OSError as error:  # The caller replaces only what has been saved.
                    if error.errno in DISK_FULL:
                        raise
        if not entries:
            return None, {}
        is_output = is_output or self.workspace.authorship.wrote
        irreplaceable = [path for path, stamp in stamps.items() if not is_output(path, stamp)]
        note = {"reason": why, "partial": True, "irreplaceable": irreplaceable}
        manifest = Manifest(kind="safety", workspace=str(self.workspace.root), files=entries, note=note)
        self.store.add(manifest)
        return manifest.id, stamps


def names_folder_of(path: str) -> str:
    """How a snapshot lists a file among too many skipped ones."""
    return path[: path.rfind("/") + 1] + "*"


async def capture_files(workspace: Workspace, store: Store, *, brief: bool = False) -> CapturedFiles:
    """Put the host's files in `store`. Files that have not changed since the last time are not read.

    `brief` is for a snapshot that nobody asked for, which must not copy all of a large project.
    """
    job = _Capture(workspace, store)
    if brief:
        size, files = job.settings.max_workspace_size, job.settings.max_workspace_files
        job.settings = dataclasses.replace(
            job.settings,
            max_workspace_size=min(size, _BRIEF_SIZE),
            max_workspace_files=min(files, _BRIEF_FILES),
        )
    with explained():
        return await job.run(job.capture, "Saving files")


class _Capture(Archivist):
    def capture(self, tree: Tree) -> CapturedFiles:
        workspace, rules = self.workspace, self.workspace.rules()
        stamps, problems = self._choose()
        unchanged, remembered = self._unchanged(stamps)
        entries = []
        with self.writing() as writer:
            for path in sorted(stamps):
                stamp = stamps[path]
                try:
                    if path in unchanged:
                        entry = _file_entry(path, stamp, stamp.size, unchanged[path])
                    elif stamp.is_file and rules.withholds(path, tree.start_of(path)):
                        problems[path] = CREDENTIALS
                        continue
                    else:
                        entry, stamps[path] = self.entry(tree, writer, path, stamp)
                except FileNotFoundError:
                    continue
                except OSError as error:
                    problems[path] = reason_of(error)
                    continue
                if entry.target is not None:
                    entry.target = tree.inner_target(path, entry.target)
                    if entry.target is None:
                        problems[path] = OUTWARD
                        continue
                entries.append(entry)
        whole = [entry for entry in entries if entry.kind == "file" and entry.size == stamps[entry.path].size]
        whole = [entry for entry in whole if entry.path not in self.open_files]
        if not len(whole) == len(unchanged) == remembered:
            memory.remember(workspace.root, "chunks", {e.path: (stamps[e.path], e.chunks) for e in whole})
        workspace.authorship.save()
        return CapturedFiles(entries, skipped(problems), writer.bytes_new)

    def _unchanged(self, stamps: dict[str, Stamp]) -> tuple[dict[str, list[str]], int]:
        """The chunks of the files that need not be read again, and how many files were remembered."""
        remembered = memory.recall(self.workspace.root, "chunks")
        count, paths = len(remembered), iter(stamps)
        unchanged: dict[str, list[str]] = {}
        # In batches, so that the records and the store's answers are not all in memory at once.
        while batch := list(itertools.islice(paths, _ASKED_AT_ONCE)):
            known = {path: remembered.pop(path) for path in batch if path in remembered}
            same = {path: chunks for path, (stamp, chunks) in known.items() if tuple(stamp) == stamps[path]}
            unchanged |= self._still_stored(same)
        return unchanged, count

    def _still_stored(self, files: dict[str, list[str]]) -> dict[str, list[str]]:
        wanted = {chunk for chunks in files.values() for chunk in chunks}
        if self.store.has(wanted):
            return files
        present = self.store.sizes(wanted).keys()
        if not self.store.has(present):
            return {}
        return {path: chunks for path, chunks in files.items() if present >= set(chunks)}

    def _choose(self) -> tuple[dict[str, Stamp], dict[str, str]]:
        workspace, rules = self.workspace, self.workspace.rules()
        stamps, complete = limits.gather(walk(str(workspace.root), rules.sends), self.settings)
        stamps |= workspace.carried_stamps(rules)
        left_out = limits.overflow(stamps, self.settings)
        for path in left_out:
            del stamps[path]
        if len(left_out) > _MAX_NAMED:
            left_out = list(set(map(names_folder_of, left_out)))
        problems = dict.fromkeys(left_out[:_MAX_NAMED], limits.OVER_THE_LIMIT)
        problems |= {path: TOO_DEEP for path, stamp in stamps.items() if stamp.hides_content(path)}
        if len(left_out) > _MAX_NAMED or not complete:
            problems[MORE_FILES] = limits.OVER_THE_LIMIT
        return stamps, problems
