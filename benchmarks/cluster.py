"""A cluster on the default local target, beside Dask's `LocalCluster` in plain ipykernel."""

import contextlib

from benchmarks.measuring import Row, cell_time, in_turns, peak_memory, scratch
from tests.support.notebook import Notebook

SMALL_TASKS = """
def add_one(number):
    return number + 1
assert sum(client.gather(client.map(add_one, range(10_000), pure=False))) == 50_005_000
"""
MAKE_DATA = """
import distributed, numpy
first, second = list(client.nthreads())[:2]
data = client.submit(numpy.random.random, 500_000_000 // 8, workers=[first], pure=False)
distributed.wait(data)
"""
TRANSFER = "client.submit(len, data, workers=[second]).result()"
ALL_TO_ALL = """
import os
workers = list(client.nthreads())
blocks = [client.submit(os.urandom, 1_000_000, workers=[each], pure=False) for each in workers]
size = lambda pieces: sum(map(len, pieces))
totals = [client.submit(size, blocks, workers=[each], pure=False) for each in workers]
assert set(client.gather(totals)) == {1_000_000 * len(workers)}
"""


def _fabric(count):
    return f"%fabric cluster local --workers {count} --threads 1"


def _dask(count):
    return (
        "from distributed import Client, LocalCluster\n"
        f"cluster = LocalCluster(n_workers={count}, threads_per_worker=1, dashboard_address='127.0.0.1:0')\n"
        "client = Client(cluster)"
    )


@contextlib.contextmanager
def _notebook(folder, *, stock):
    with Notebook(folder, stock=stock) as notebook:
        notebook.run("1")
        yield notebook
        notebook.run("client.shutdown()" if stock else "%fabric cluster stop")


def _ready(folder, *, stock):
    with _notebook(folder, stock=stock) as notebook:
        return cell_time(notebook, (_dask if stock else _fabric)(8))


def _transfer(notebook):
    notebook.run(MAKE_DATA)
    took = cell_time(notebook, TRANSFER)
    notebook.run("del data")
    return took


def speed():
    with scratch() as folder:
        with _notebook(folder, stock=False) as ours, _notebook(folder, stock=True) as theirs:
            ours.run(_fabric(2))
            theirs.run(_dask(2))
            times = in_turns(3, lambda: cell_time(ours, SMALL_TASKS), lambda: cell_time(theirs, SMALL_TASKS))
            yield Row("10,000 small tasks on two workers", "LocalCluster", *times, 1.5)
            times = in_turns(3, lambda: _transfer(ours), lambda: _transfer(theirs))
            yield Row("500 MB from one worker to another", "LocalCluster", *times, 2)
        times = in_turns(3, lambda: _ready(folder, stock=False), lambda: _ready(folder, stock=True))
        yield Row("eight workers ready", "LocalCluster", *times, 2)


def memory():
    """Half are isolated and half are not, so the host carries what one half sends the other."""
    with (
        scratch() as folder,
        _notebook(folder, stock=False) as notebook,
        peak_memory(notebook.process) as peak,
    ):
        for count in (8, 16):  # In steps, each of which ends within the notebook driver's patience.
            notebook.run(_fabric(count))
            notebook.run(f"%fabric cluster subprocess --workers {count} --threads 1 --trust")
        notebook.run(ALL_TO_ALL)
    yield Row("the host's memory with 32 workers, all sending to all", "the limit", peak[0], 300e6, 1, "B")


def rows():
    yield from speed()
    yield from memory()
