from tests.common.state.steps import SAVE, load

START = """import ctypes
class Matrix:
    def __init__(self, rows):
        self.handle, self.total, self.weight = ctypes.c_void_p(1), sum(rows), 1
        open('made.txt', 'a').write('.')
    def set_weight(self, weight): self.weight = weight
    def write(self): ...
    def doubled(self): return Matrix([self.total * 2])
def rebuild(*names, dry_run=False):
    from fabric_kernel.common.shell import context, rebuild
    return rebuild.rebuild(context.Context(get_ipython(), None, print), list(names), dry_run)"""


def test_only_the_statements_that_made_the_lost_run_again_in_order(notebook):
    cells = [
        "rows = [1, 2]; train = Matrix(rows); open('once.txt', 'a').write('.')",
        "%%time\ntrain.set_weight(5)\ntwice, step = train.doubled(), 0",
        "twice = twice.doubled()\nstep += 1\ntrain.write()",
        "sets = {}\nsets['a'] = Matrix(rows)\nrows = [1, 2]",
    ]
    check = """plan = rebuild('twice', dry_run=True)
assert plan['rebuilt'] == ['train', 'twice'] and 'train' not in globals()
assert open('made.txt').read() == '....'
assert [each['cell'] for each in plan['statements']] == [2, 3, 3, 4]
done = rebuild()
assert done['rebuilt'] == ['sets', 'train', 'twice'] and not done['refused'], done
assert (train.weight, twice.total, sets['a'].total, step) == (5, 12, 3, 1) and open('once.txt').read() == '.'
assert len(done['notices']) == 1 and 'train.write()' in done['notices'][0] and rebuild()['rebuilt'] == []"""
    (saved,) = notebook.run(START, *cells, SAVE)
    _, saved = notebook.run(load(saved), check, SAVE)
    notebook.run(load(saved), "assert rebuild()['rebuilt'] == ['sets', 'train', 'twice']")


def test_nothing_is_made_from_an_input_that_has_changed(notebook):
    made = """import numpy as np, pandas as pd
a, b, c, d, e, frame = [1], np.ones(9), [3], [4], [5], pd.DataFrame({'n': [1], 's': ['x']})
def from_e(): return Matrix(e)
def spoil(values): values[3] = 0
rebound, spoiled, deleted, appended, hidden = Matrix(a), None, None, None, None
spoiled = Matrix(b); deleted = Matrix(c); appended = Matrix(d); hidden = from_e(); sound = Matrix(frame.n)
child = spoiled.doubled()
for _ in range(2): looped = Matrix([])
open('rows.txt', 'w').close()
failing = Matrix(map(int, open('rows.txt')))"""
    later = "a = [2]; spoil(b); del c; d.append(1); e.clear(); frame.describe()\n!rm rows.txt"
    check = """done = rebuild()
assert done['rebuilt'] == ['sound'] and sound.total == 1, done
why = done['refused']
assert 'a has changed since in cell 3' in why['rebound'] and 'c no longer' in why['deleted'], why
assert all('has changed' in why[name] for name in ('spoiled', 'child', 'appended', 'hidden')), why
assert 'loop' in why['looped'] and 'rows.txt' in why['failing'] and not why.keys() & globals().keys()"""
    (saved,) = notebook.run(START, made, later, SAVE, needs=["pandas"])
    notebook.run(load(saved), check, needs=["pandas"])
