"""What all the benchmarks share: taking turns with a baseline, watching memory, and printing a row."""

import contextlib
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support.notebook import Notebook

GB = 10**9


class Row(NamedTuple):
    work: str
    against: str
    ours: float
    theirs: float
    at_most: float | None = None
    unit: str = "s"
    note: str = ""

    @property
    def missed(self):
        return self.at_most is not None and self.ours / self.theirs > self.at_most

    def __str__(self):
        limit = "" if self.at_most is None else f"{self.at_most:g}x{' MISSED' * self.missed}"
        cells = [self.work, self._amount(self.ours), self.against, self._amount(self.theirs)]
        ratio = f"{self.ours / self.theirs:.{3 if self.unit == 'B' else 2}f}x"
        return f"| {' | '.join([*cells, ratio, limit, self.note])} |"

    def _amount(self, value):
        if self.unit == "B":
            return f"{value / 1e6:.{0 if value > 1e7 else 2}f} MB"
        return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


HEADING = "| work | Fabric | against | that | ratio | at most | notes |\n|" + " --- |" * 7


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def in_turns(rounds, *measures):
    """The median of each. They take turns, so that a busy moment of the machine hits them all."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


@contextlib.contextmanager
def scratch():
    """A new folder for a notebook, with a new `FABRIC_HOME` beside it."""
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as folder:
        (home := Path(folder, "home")).mkdir()
        (project := Path(folder, "project")).mkdir()
        with mock.patch.dict(os.environ, FABRIC_HOME=str(home)):
            yield project


def start_to_first_result(notebook: Notebook, handshake=False):
    """With `handshake`, as batch runners do: `wait_for_ready` first, which ends with 0.2 s of listening."""
    started = time.perf_counter()
    notebook.launch()
    try:
        if handshake:
            notebook.client.wait_for_ready(120)
        notebook.client.execute("1 + 1")
        assert notebook.client.get_shell_msg(timeout=120)["content"]["status"] == "ok"
        return time.perf_counter() - started
    finally:
        notebook.close()


def cell_time(notebook, code="1 + 1", cells=1):
    return statistics.median(timed(lambda: notebook.run(code)) for _ in range(cells))


def two_sizes(measure, small, large):
    """The figures that `measure(size, figures)` notes. In its block, cells take turns between the sizes."""
    figures = [], []
    with measure(small, figures[0]) as first, measure(large, figures[1]) as second:
        os.sync()
        cells = in_turns(11, *(lambda each=each: cell_time(each, cells=20) for each in (first, second)))
        for noted, cell in zip(figures, cells, strict=True):
            noted.append(cell)
    return figures


@contextlib.contextmanager
def peak_memory(process):
    """Yields a list whose one item becomes the process's largest resident size."""
    peak, done = [process.memory_info().rss], threading.Event()

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def make_files(folder, count):
    """Small files of text, a hundred to a folder."""
    for number in range(count):
        (parent := folder / f"{number // 100:04}").mkdir(parents=True, exist_ok=True)
        (parent / f"{number}.txt").write_text(os.urandom(500).hex())
