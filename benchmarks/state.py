"""Snapshots and a handoff of 1 GB of arrays, beside dill; and of small objects, beside cloudpickle."""

import json
import os
import statistics
import time

from benchmarks.measuring import GB, Row, cell_time, peak_memory, scratch, timed
from tests.support.notebook import Notebook

ROUNDS = 5
MAKE = """
import numpy as np, pandas as pd
rng = np.random.default_rng(0)
signal = rng.random(50_000_000)
pixels = rng.integers(0, 255, 280_000_000, dtype=np.uint8)
frame = pd.DataFrame({name: rng.random(10_000_000) for name in "abc"})
frame["when"] = pd.date_range("2025", periods=len(frame), freq="s")
"""
CHANGE = "signal[:500_000] += 1; pixels[:2_800_000] += 1; frame.iloc[:100_000, :3] += 1"
HANDOFF_CELLS = {
    "the same, as the next cell": ("bubblewrap", 0),
    "the same, as the next cell on subprocess": ("subprocess", 0),
    "the same, as a cell 5 s later": ("bubblewrap", 5),
}
SHAPES = {
    "300,000 nested dicts": "x = [{'id': n, 'tags': [str(n)], 'at': {'x': n / 3}} for n in range(300_000)]",
    "100,000 small arrays": "import numpy as np\nx = [np.arange(n, n + 20.0) for n in range(100_000)]",
    "a graph of 250,000 edges": "import networkx as nx\nx = nx.gnm_random_graph(50_000, 250_000, seed=0)",
    "a tree of 270,000 instances": """class Node:
    def __init__(self, depth, parent):
        self.parent, self.children = parent, [Node(depth - 1, self) for _ in range(3 * bool(depth))]
x = Node(11, None)""",
    "100,000 sets of text": "x = {n: {str(n * step % 5000) for step in range(8)} for n in range(100_000)}",
    "200,000 small frozensets": "x = {frozenset((n, n * 7 % 1000, n % 13)): n for n in range(200_000)}",
    "10,000 small Series": "import pandas as pd\nx = {n: pd.Series([n, 2.0]) for n in range(10_000)}",
    "5,000 groups of a DataFrame": """import pandas as pd
x = dict(list(pd.DataFrame({'k': [n % 5000 for n in range(50_000)], 'v': 1.5, 's': 't'}).groupby('k')))""",
    "100,000 rows of a matrix": "import numpy as np\nx = list(np.random.random((100_000, 16)))",
    "100,000 instances with a __getstate__": """class Row:
    def __init__(self, n): self.n, self.name = n, str(n)
    def __getstate__(self): return dict(vars(self))
x = [Row(n) for n in range(100_000)]""",
    "300,000 dicts and a selection of them": """rows = [{'id': n, 'name': str(n)} for n in range(300_000)]
x = [row for row in rows if row['id'] % 2]""",
    "a dict of 2,000,000 numbers": "x = {n: 2 * n for n in range(2_000_000)}",
    "one set of 500,000 tuples": "x = {(n, str(n)) for n in range(500_000)}",
    "one set of 1,000,000 words": "x = {f'word {n}' for n in range(1_000_000)}",
    "one set of 2,000,000 numbers": "x = set(range(0, 6_000_000, 3))",
    "20,000 sets of 50 numbers": """import random
x = {n: set(random.sample(range(100_000), 50)) for n in range(20_000)}""",
    "100,000 lists of 40 numbers": "x = [[n * step % 50_000 for step in range(40)] for n in range(100_000)]",
    "300,000 dicts and an index of them": """rows = [{'id': n, 'name': str(n)} for n in range(300_000)]
x = {row['id']: row for row in rows}""",
    "100,000 XML elements": """import xml.etree.ElementTree as xml
x = xml.Element('root')
for n in range(100_000): xml.SubElement(x, 'row', n=str(n)).text = 't'""",
}
# What a command costs however little it stores, which cloudpickle's time is credited with.
COMMAND_SECONDS = 0.05
# The high-water mark is reset through clear_refs, which is Linux's.
RESET_PEAK = "open('/proc/self/clear_refs', 'w').write('5')"
MEMORY = "[int(line.split()[1]) * 1024 for line in open('/proc/self/status') if line[:5] == '{}'][0]"


def _by_fabric():
    # Each snapshot is in the cell that makes its change, so that no autosave has done its work for it.
    with scratch() as folder, Notebook(folder) as notebook:

        def snapshot_after(code):
            printed = notebook.run(f"{code}\n%fabric snapshot --json").stdout
            return json.loads(printed)["seconds"]

        notebook.run("1")
        with peak_memory(notebook.process) as host:
            first = snapshot_after(f"{MAKE}\n{RESET_PEAK}\nbefore = {MEMORY.format('VmRSS')}")
            extra = int(notebook.value(f"{MEMORY.format('VmHWM')} - before"))
            os.sync()
            second = snapshot_after(CHANGE)
    with scratch() as folder, Notebook(folder) as notebook:
        notebook.run("1")
        with peak_memory(notebook.process) as moving:
            moved = json.loads(notebook.run(f"{MAKE}\n%fabric handoff --new --json").stdout)
        assert moved["not_carried"] == [] and notebook.value("len(frame)") == "10000000"
    return first, second, moved["seconds"], extra, max(host + moving)


def _handoff_cell(provider, pause):
    """The wall time of a cell of its own, sent this long after the one that made the state."""
    with scratch() as folder, Notebook(folder, provider) as notebook:
        notebook.run(MAKE)
        time.sleep(pause)
        seconds = timed(lambda: notebook.run("%fabric handoff --new"))
        assert notebook.value("len(signal), len(pixels), len(frame)") == "(50000000, 280000000, 10000000)"
    return seconds


def _by_dill():
    with scratch() as folder:
        with Notebook(folder, stock=True) as notebook:
            notebook.run(f"{MAKE}\nimport dill")
            dump = timed(lambda: notebook.run("dill.dump_module('state.pkl')"))
        arrival = Notebook(folder, stock=True)

        def load():
            arrival.launch()
            arrival.client.execute("import dill; dill.load_module('state.pkl'); assert len(frame)")
            assert arrival.client.get_shell_msg(timeout=120)["content"]["status"] == "ok"

        try:
            return dump, dump + timed(load)
        finally:
            arrival.close()


def _giving_way(make):
    """What a cell waits for when it arrives in the middle of an autosave."""
    with scratch() as folder, Notebook(folder) as notebook:
        usual = cell_time(notebook, cells=50)
        notebook.run(make)
        times = []
        for _ in range(15):
            time.sleep(0.07)  # The save begins after 0.04 s.
            times.append(cell_time(notebook))
    return statistics.median(times) - usual


def _small_objects(make):
    """Seconds for a snapshot, cloudpickle's dump to a file, a restore, and the load of that file."""
    with scratch() as folder, Notebook(folder) as notebook:
        notebook.run("%fabric snapshot empty")

        def with_its_time(code):
            return f"began = time.perf_counter()\n{code}\nprint(time.perf_counter() - began)\ndel file"

        notebook.run("import cloudpickle, tempfile, time\nrows = None\npath = tempfile.mkstemp()[1]")
        # Both save the same objects, in the cell that makes them, so that no autosave has done the work.
        dumping = with_its_time("with open(path, 'wb') as file: cloudpickle.dump((rows, x), file, 5)")
        dump, save = notebook.run(f"{make}\n{dumping}\n%fabric snapshot full --json").stdout.split("\n", 1)
        notebook.run("del x, rows")
        restore = json.loads(notebook.run("%fabric restore full --json").stdout)
        assert restore["not_carried"] == []
        load = notebook.run(
            with_its_time("with open(path, 'rb') as file: copy = cloudpickle.load(file)")
        ).stdout
        notebook.run("__import__('os').remove(path)")
    dump, load = float(dump) + COMMAND_SECONDS, float(load) + COMMAND_SECONDS
    return json.loads(save)["seconds"], dump, restore["seconds"], load


def small_object_rows(rounds=3):
    for what, make in SHAPES.items():
        results = [_small_objects(make) for _ in range(rounds)]
        save, dump, restore, load = map(statistics.median, zip(*results, strict=True))
        yield Row(f"snapshot of {what}", "cloudpickle.dump", save, dump, 2.0)
        yield Row(f"restore of {what}", "cloudpickle.load", restore, load, 1.5)


def rows():
    yield from small_object_rows()
    for what, make in (
        ("1 GB of arrays", MAKE),
        ("500,000 dicts", "rows = [{'n': n} for n in range(500_000)]"),
    ):
        yield Row(f"a cell's wait for an autosave of {what}", "the limit", _giving_way(make), 0.02, 1)
    results = [
        (*_by_fabric(), *_by_dill(), *(_handoff_cell(*how) for how in HANDOFF_CELLS.values()))
        for _ in range(ROUNDS)
    ]
    first, second, handoff, extra, host, dump, move, *cells = map(
        statistics.median, zip(*results, strict=True)
    )
    yield Row("first snapshot of 1 GB", "dill.dump_module", first, dump, 0.5)
    yield Row("next snapshot, 1% changed", "dill.dump_module", second, dump, 0.1)
    yield Row("local handoff of 1 GB", "dill dump, new kernel, load", handoff, move, 0.7)
    for what, seconds in zip(HANDOFF_CELLS, cells, strict=True):
        yield Row(what, "dill dump, new kernel, load", seconds, move, 0.7)
    yield Row("extra memory in the sandbox", "the state", extra, GB, 0.1, "B")
    yield Row("the host's memory meanwhile", "the limit", host, 200e6, 1, "B")
