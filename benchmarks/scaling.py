"""Ten times the work, against the usual amount. Time and the host's memory may grow ten times at most."""

import contextlib
import statistics

from benchmarks.measuring import Row, cell_time, make_files, peak_memory, scratch, timed
from tests.support.notebook import Notebook
from tests.support.sshd import Sshd


def _variables(notebook, count):
    notebook.run(f"globals().update({{f'v{{n}}': {{'n': [n, str(n)]}} for n in range({count})}})")
    return timed(lambda: notebook.run("%fabric snapshot s\n%fabric restore s"))


def _files(notebook, count):
    make_files(notebook.folder, count)
    with Sshd() as host:
        took = timed(lambda: notebook.run(f"%fabric snapshot\n%fabric handoff {host.words}"))
        notebook.run("%fabric stop")
    return took


AT_ONCE = (
    ("snapshot and restore of {:,} variables", _variables, 2000),
    ("snapshot and SSH handoff of {:,} files", _files, 4000),
)
SNAPSHOT = "import os; data = os.urandom(100_000)\n%fabric snapshot"
REPEATED = (
    ("taking and listing {:,} snapshots", SNAPSHOT, "%fabric snapshots", 100),
    ("{:,} cells, then a snapshot", "x = 1", "%fabric snapshot", 1000),
)


@contextlib.contextmanager
def _watched_notebook():
    with scratch() as folder, Notebook(folder) as notebook:
        notebook.run("1\n%fabric snapshot")
        with peak_memory(notebook.process) as peak:
            yield notebook, peak


def _at_once(work, count):
    with _watched_notebook() as (notebook, peak):
        return work(notebook, count), peak[0]


def _repeated(text, code, last, usual):
    """Ten short sessions, one after another, take turns with one that is ten times as long."""
    in_short, in_long, endings = [], [], []
    with _watched_notebook() as (long, long_peak):
        for _ in range(10):
            with _watched_notebook() as (short, short_peak):
                for _ in range(10):
                    in_long += [cell_time(long, code) for _ in range(usual // 10)]
                    in_short += [cell_time(short, code) for _ in range(usual // 10)]
                endings.append(cell_time(short, last))
        large = sum(in_long) + cell_time(long, last), long_peak[0]
    yield from _growth(text, usual, (sum(in_short + endings) / 10, short_peak[0]), large)
    late, early = (statistics.mean(times[-usual:]) for times in (in_long, in_short))
    yield Row("each of the last tenth", f"each of {usual:,}", late, early, 10)


def _growth(text, usual, small, large):
    yield Row(text.format(10 * usual), f"{usual:,}", large[0], small[0], 10)
    yield Row("the host's memory meanwhile", f"{usual:,}", large[1], small[1], 10, "B")


def rows():
    for text, work, usual in AT_ONCE:
        yield from _growth(text, usual, _at_once(work, usual), _at_once(work, 10 * usual))
    for work in REPEATED:
        yield from _repeated(*work)
