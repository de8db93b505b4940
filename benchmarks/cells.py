"""Cells in the default local sandbox, beside stock ipykernel."""

from functools import partial

from benchmarks.measuring import Row, cell_time, in_turns, scratch, start_to_first_result
from tests.support.notebook import Notebook

STOCK = "stock ipykernel"
LINES = "for number in range(200_000): print(number)"
LARGE = "display({'text/plain': 'x' * 20_000_000}, raw=True)"
PRINTED = "print(('y' * 79 + '\\n') * 250_000)"


def _start(folder, stock, handshake):
    return start_to_first_result(Notebook(folder, stock=stock), handshake)


def rows():
    with scratch() as folder:
        for handshake, how in ((True, "after jupyter_client's handshake"), (False, "the cell sent at once")):
            starts = [partial(_start, folder, stock, handshake) for stock in (False, True)]
            in_turns(1, *starts)
            yield Row(f"start to first result, {how}", STOCK, *in_turns(25, *starts), 1.4)
        with Notebook(folder) as fabric, Notebook(folder, stock=True) as stock:

            def both(rounds, code, cells=1):
                return in_turns(rounds, *(partial(cell_time, each, code, cells) for each in (fabric, stock)))

            yield Row("a trivial cell", STOCK, *both(11, "1 + 1", 100), 1.25)
            yield Row("200,000 printed lines", STOCK, *both(21, LINES), 1.1)
            yield Row("one 20 MB output", STOCK, *both(11, LARGE), 1.25)
            yield Row("20 MB of printed text", STOCK, *both(11, PRINTED), 1.25)
