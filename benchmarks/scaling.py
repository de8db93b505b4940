"""Ten times the work, against the usual amount. Time and the host's memory may grow ten times at most."""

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


def _snapshots(notebook, count):
    code = "import os; data = os.urandom(100_000)\n%fabric snapshot"
    return sum(cell_time(notebook, code) for _ in range(count)) + cell_time(notebook, "%fabric snapshots")


def _cells(notebook, count):
    took = sum(cell_time(notebook, f"x = {number}") for number in range(count))
    return took + cell_time(notebook, "%fabric snapshot")


WORK = (
    ("snapshot and restore of {:,} variables", _variables, 2000),
    ("snapshot and SSH handoff of {:,} files", _files, 4000),
    ("taking and listing {:,} snapshots", _snapshots, 100),
    ("{:,} cells, then a snapshot", _cells, 1000),
)


def _measure(work, count):
    with scratch() as folder, Notebook(folder) as notebook:
        notebook.run("1\n%fabric snapshot")
        with peak_memory(notebook.process) as peak:
            return work(notebook, count), peak[0]


def rows():
    for text, work, usual in WORK:
        small, large = _measure(work, usual), _measure(work, 10 * usual)
        yield Row(text.format(10 * usual), f"{usual:,}", large[0], small[0], 10)
        yield Row("the host's memory meanwhile", f"{usual:,}", large[1], small[1], 10, "B")
