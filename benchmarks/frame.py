"""A data frame of 200 MB over a home connection, beside writing Parquet, rsync, and reading it there."""

from benchmarks.home_link import home_link
from benchmarks.measuring import scratch
from benchmarks.tables import ORDERS
from tests.support.notebook import Notebook

ROWS = 2_000_000
BY_HAND = "Parquet, rsync, read"
DIGEST = "int(pd.util.hash_pandas_object(df).sum())"
EDIT = "df.iloc[:100] = df.iloc[{0}:{0} + 100].set_axis(df.index[:100])"


def _by_hand(link, folder):
    def move():
        stock.run("df.to_parquet('../df.parquet')")
        link.rsync(folder.parent / "df.parquet", "-W")
        link.run("python3 -c \"import pandas; pandas.read_parquet('by-hand/df.parquet')\"")

    with Notebook(folder, stock=True) as stock:
        stock.run(f"{ORDERS}\ndf = orders({ROWS})")
        return link.cost(move)


def _handoff(link, notebook, target):
    before = notebook.value(DIGEST)
    cost = link.cost(lambda: notebook.fabric(f"handoff {target}"))
    assert notebook.value(DIGEST) == before
    return cost


def rows():
    with scratch() as folder, home_link(folder) as link:
        by_hand = _by_hand(link, folder)
        with Notebook(folder) as notebook:
            notebook.run(f"{ORDERS}\ndf = orders({ROWS}, 1)")
            size = int(notebook.value("int(df.memory_usage(deep=True).sum())"))
            yield _handoff(link, notebook, link.words).row("handoff of a 200 MB frame", BY_HAND, by_hand, 0.9)

            def edit_and_return():
                notebook.run(EDIT.format(100))
                notebook.fabric("handoff bubblewrap")

            yield link.cost(edit_and_return).share_row("coming home after a small edit", size, 0.02)
            notebook.run("df = df.iloc[1:].copy()")
            yield _handoff(link, notebook, link.words).share_row(
                "going back without its first row", size, 0.02
            )
        with Notebook(folder) as notebook:
            notebook.run(f"{ORDERS}\ndf = orders({ROWS}, 2)")
            notebook.fabric(f"prepare {link.words} --wait")
            notebook.run(EDIT.format(100))
            cost = _handoff(link, notebook, link.words)
            yield cost.row("handoff after `prepare` and a small edit", BY_HAND, by_hand, 0.25)
