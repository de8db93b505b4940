"""A CSV file over a home connection, beside `rsync -z`: it arrives, changes, and outlasts a kernel."""

import zlib

from benchmarks.home_link import home_link
from benchmarks.measuring import scratch
from benchmarks.tables import ORDERS
from tests.support.notebook import Notebook


def rows():
    exec(ORDERS, scope := {})
    text = scope["orders"](550_000).to_csv(index=False).encode()
    grown = text + text[:50_000]
    steps = (
        ("first sync of a 54 MB text file", text, 1.1),
        ("append to it", grown, 1.0),
        ("insert a first line", b"a title\n" + grown, 1.0),
    )
    with scratch() as folder, home_link(folder) as link:
        file, twin, moved = folder / "orders.csv", folder.parent / "orders.csv", folder / "moved.csv"
        with Notebook(folder, link.words) as notebook:
            notebook.run("import zlib")
            for work, content, at_most in steps:
                twin.write_bytes(content)
                by_hand = link.cost(lambda: link.rsync(twin, "-z"))
                ours = link.cost(lambda content=content: (file.write_bytes(content), notebook.run("pass")))
                there = notebook.value("zlib.crc32(open('orders.csv', 'rb').read())")
                assert int(there) == zlib.crc32(content)
                yield ours.row(work, "`rsync -z`", by_hand, at_most)

            rename = link.cost(lambda: (file.rename(moved), notebook.run("open('moved.csv').close()")))
            yield rename.share_row("rename it", len(text), 0.02)

            def edit_there():
                notebook.run("!sed -i 1d moved.csv")
                notebook.fabric("sync")

            yield link.cost(edit_there).share_row("a cell deletes its first line", len(text), 0.02)
            assert moved.read_bytes() == grown

            restart = link.cost(lambda: (notebook.restart(), notebook.run("open('moved.csv').close()")))
            yield restart.share_row("restart the kernel", len(text), 0.02)
