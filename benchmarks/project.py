"""A project of 500,000 files beside one of 50,000, on a server with a fast link."""

import contextlib
import os

from benchmarks.measuring import Row, peak_memory, scratch, timed, two_sizes
from tests.support.notebook import Notebook
from tests.support.sshd import Sshd

SMALL = 50_000
FIGURES = (
    ("first handoff", 11, "s"),
    ("a cell with nothing changed", 1.25, "s"),
    ("a cell after one edit", None, "s"),
    ("a new kernel's first cell there", 11, "s"),
    ("the host's CPU time", 11, "s"),
    ("the host's memory", 10, "B"),
)


def _make(folder, count):
    """One file in four has content, since each of those takes a block of the disk on both sides."""
    for number in range(count):
        if number % 200 == 0:
            os.mkdir(parent := f"{folder}/{number // 200:04}")
        with open(f"{parent}/{number}.txt", "wb", 0) as file:
            file.write(b"" if number % 4 else os.urandom(300).hex().encode())


def _read_all(folder):
    """The system may have dropped the larger project from memory and kept the smaller."""
    for parent, _, names in os.walk(folder):
        for name in (name for name in names if name.endswith(".txt")):
            with open(f"{parent}/{name}", "rb", 0) as file:
                file.read()


@contextlib.contextmanager
def _measure(count, figures):
    with scratch() as folder, Sshd() as host:
        _make(folder, count)
        with Notebook(folder) as notebook, peak_memory(notebook.process) as peak:
            notebook.run("x = 1")
            _read_all(folder)
            figures.append(timed(lambda: notebook.fabric(f"handoff {host.words}")))
            assert int(notebook.value("sum(len(f) for *_, f in __import__('os').walk('.'))")) == count
            yield notebook
            (folder / "new.py").write_text("y = 2")
            edit = timed(lambda: notebook.run("import new"))
            seconds = sum(notebook.process.cpu_times()[:2])
        _read_all(folder)
        _read_all(host.home)
        with Notebook(folder, host.words) as notebook:
            again = timed(lambda: notebook.run("import new"))
    figures += edit, again, seconds, peak[0]


def rows():
    figures = zip(FIGURES, *two_sizes(_measure, SMALL, 10 * SMALL), strict=True)
    for (work, at_most, unit), small, large in figures:
        yield Row(f"{work}, {10 * SMALL:,} files", f"{SMALL:,}", large, small, at_most, unit)
