"""A project of 20 GB beside one of 2 GB, on a server with a fast link. It needs 50 GB of free disk."""

import contextlib
import os

from benchmarks.measuring import GB, Row, peak_memory, scratch, timed, two_sizes
from tests.support.notebook import Notebook
from tests.support.sshd import Sshd

FILE_SIZE = 100_000_000
FIGURES = (
    ("first handoff", 11, "s"),
    ("a cell with nothing changed", 1.25, "s"),
    ("a new kernel's first cell there", 11, "s"),
    ("the host's memory", 10, "B"),
)


@contextlib.contextmanager
def _measure(size, figures):
    with scratch() as folder, Sshd() as host:
        for number in range(int(size) // FILE_SIZE):
            (folder / f"{number}.bin").write_bytes(os.urandom(FILE_SIZE))
        os.sync()
        with Notebook(folder) as notebook, peak_memory(notebook.process) as peak:
            notebook.run("import os")
            figures.append(timed(lambda: notebook.fabric(f"handoff {host.words}")))
            assert int(notebook.value("sum(map(os.path.getsize, os.listdir()))")) == size
            yield notebook
        with Notebook(folder, host.words) as notebook:
            again = timed(lambda: notebook.run("1"))
    figures += again, peak[0]


def rows():
    for (work, at_most, unit), small, large in zip(
        FIGURES, *two_sizes(_measure, 2 * GB, 20 * GB), strict=True
    ):
        yield Row(f"{work}, 20 GB", "2 GB", large, small, at_most, unit)
