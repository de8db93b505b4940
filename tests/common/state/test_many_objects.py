"""Thousands of small objects are pickled together, and must come back as single ones do."""

import pickle

import pytest

from fabric_kernel.common.state.kinds import set_order
from fabric_kernel.common.state.subgraphs.opcodes import may_make_a_set
from tests.common.state.steps import AS_IF_MANY, SAVE, load, save

ROUTES = ["3.10", "3.14"]


def move(notebook, make, check, **how):
    (saved,) = notebook.run(make, SAVE, **how)
    (report,) = notebook.run(load(saved), check, **how)
    return [lost["name"] for lost in report["not_carried"]]


@pytest.mark.parametrize("python", ROUTES)
def test_selections_from_long_lists_hold_the_same_objects(notebook, python):
    make = """import types
users = [{'id': n} for n in range(30_000)]
items = [types.SimpleNamespace(id=n) for n in range(3000)]
odd = [user for user in users if user['id'] % 2]
drawn, nearly = tuple(users[n * n % 997] for n in range(5000)), users[:2000] + [{'id': 7}] + users[:2000]
orders = {n: (users[n * 7], items[n % 3000], [n]) for n in range(4000)}
mixed = [users[n // 2] if n % 50 else [users[n // 2]] for n in range(4000)]"""
    check = """assert all(a is b for a, b in zip(odd, users[1::2], strict=True))
assert all(user is users[n * n % 997] for n, user in enumerate(drawn)) and len(drawn) == 5000
assert nearly[2000] == users[7] and nearly[2000] is not users[7] and nearly[2001] is users[0]
assert all(u is users[n * 7] and i is items[n % 3000] and own == [n] for n, (u, i, own) in orders.items())
assert all((each if n % 50 else each[0]) is users[n // 2] for n, each in enumerate(mixed))"""
    assert move(notebook, make, check, python=python) == []


@pytest.mark.parametrize("python", ROUTES)
@pytest.mark.parametrize("fault", ["int(state['n'] != 7 or 'x')", "state['n'] == 7 and sys.exit()"])
def test_one_that_fails_to_load_costs_only_its_holders(notebook, python, fault):
    make = f"""import sys
class Row:
    def __init__(self, n): self.n, self.tags = n, [n]
    def __setstate__(self, state):
        {fault}
        vars(self).update(state)
rows = [Row(n) for n in range(3000)]
bad, its_tags, good, others, some = rows[7], rows[7].tags, rows[8], rows[8:], rows[:100]"""
    check = "assert good is others[0] and len(others) == 2992 and its_tags == [7]"
    assert move(notebook, make, check, python=python) == ["rows", "bad", "some"]


def test_a_class_that_is_missing_on_arrival_costs_only_its_holders(notebook):
    make = """import types
with open('gone.py', 'w') as file: file.write('class Thing: pass')
import gone
rows = [types.SimpleNamespace(tags=[n]) for n in range(3000)] + [gone.Thing()]
row = rows[5]
del gone, file"""
    (saved,) = notebook.run(make, SAVE, "import os; os.remove('gone.py')")
    (report,) = notebook.run(load(saved), "assert row.tags == [5]")
    assert [(lost["name"], "gone" in lost["reason"]) for lost in report["not_carried"]] == [("rows", True)]


@pytest.mark.parametrize("python", ROUTES)
def test_subclasses_and_shared_attributes_bypass_their_own_methods(notebook, python):
    make = """class Counted(list):
    def append(self, item): raise AssertionError
    extend = __iter__ = append
class Dotted(dict):
    __getattr__ = dict.__getitem__
class Twin(dict):
    def __init__(self, **items): super().__init__(items); self.__dict__ = self
class Label(str):
    def __new__(cls, text, n): return super().__new__(cls, text)
class Borg:
    state = {}
    def __init__(self): self.__dict__ = self.state
rows = [(Counted([n]), Dotted(n=n), Twin(n=n), Label('a', n), Borg()) for n in range(1500)]
borgs = [Borg() for _ in range(3000)]
rows[9][3].note = 'kept'"""
    check = """counted, dotted, twin, label, borg = rows[9]
twin.m = borg.m = 1
assert (counted[0], dotted.n, twin, label, label.note) == (9, 9, {'n': 9, 'm': 1}, 'a', 'kept')
assert rows[10][4].m == borgs[2000].m == 1"""
    assert move(notebook, make, check, python=python) == []


def test_instances_in_a_short_list_still_share_their_attributes(notebook):
    make = """class Borg:
    def __init__(self, state): self.__dict__ = state
borgs = [Borg(state) for state in [{'n': 0}] * 50]
singles = [Borg({'n': n}) for n in range(50)]
names = vars(singles[3])"""
    check = "borgs[0].n = names['n'] = 9\nassert borgs[40].n == singles[3].n == 9"
    assert move(notebook, make, check) == []


@pytest.mark.parametrize("neighbours", ["[nodes[n // 2]]", "{nodes[n // 2]}", "{(nodes[n // 2], 1): 2}"])
def test_nodes_that_hash_by_their_attributes_are_found_again(notebook, neighbours):
    make = f"""class Node:
    n = -1
    def __hash__(self): return self.n
    def __eq__(self, other): return self.n == other.n
nodes = [Node() for _ in range(3000)]
for n, node in enumerate(nodes): node.n = n
for n, node in enumerate(nodes): node.near = {neighbours}
index = {{node: node.n for node in nodes}}"""
    check = """assert all(key in node.near for node in nodes for key in node.near)
assert [index[node] for node in nodes] == list(range(3000))"""
    assert move(notebook, make, check) == []


@pytest.mark.parametrize("beside", ["None", "float('nan')", "pickle.dumps(float('nan'))"])
def test_numpys_nan_is_itself_and_what_looks_like_it_is_unharmed(notebook, beside):
    make = f"""import pickle, types, numpy as np
rows = [types.SimpleNamespace(value=np.nan if n % 2 else n) for n in range(3000)]
rows[0].other = {beside}"""
    check = f"assert rows[2999].value is np.nan and repr(rows[0].other) == repr({beside})"
    assert move(notebook, make, check, needs=["numpy"]) == []


def test_small_frames_and_views_share_memory_as_before(notebook):
    make = """import numpy as np, pandas as pd
matrix = np.zeros((3000, 400))
rows, frames = list(matrix), [pd.DataFrame({'a': [n, 2], 'b': ['x', 'y']}) for n in range(300)]
pairs = [(frame, frame['a']) for frame in map(pd.DataFrame.copy, frames)]
frames[200].source = 'kept'"""
    check = """matrix[2500] = 7
frame, column = pairs[250]
frame.iloc[0, 0] = -1
assert rows[2500][3] == 7 and frames[200].source == 'kept' and frames[299].a.tolist() == [299, 2]
assert column.tolist() == [250, 2] or pd.__version__ < '3'"""
    assert move(notebook, make, check, needs=["pandas"]) == []


def test_a_list_of_numbers_keeps_the_odd_object_among_them(notebook):
    make = """shared, blob, empty = [1], bytearray(b'a'), {}
numbers = [n / 2 for n in range(50_000)]
numbers[101], numbers[20_001], numbers[40_001] = shared, blob, empty"""
    check = "assert numbers[101] is shared and numbers[20_001] is blob and numbers[40_001] is empty"
    assert move(notebook, make, check) == []


def test_a_save_keeps_no_hold_on_the_objects(notebook):
    make = """import gc, types, weakref
class Row: pass
gc.disable()
rows = [types.SimpleNamespace(row=Row()) for _ in range(3000)]"""
    notebook.run(make, SAVE, "last = weakref.ref(rows[-1].row)\ndel rows\nassert last() is None")


@pytest.mark.parametrize(
    ("value", "has_set"),
    [
        ([0x9491, "text", 1.5, b"\x91\x94", 1 << 70], False),
        ([0x9491, "text", frozenset({1, 2})], True),
        (["text" * 100, {1, 2}], True),
    ],
)
def test_bytes_within_values_are_not_taken_for_sets(value, has_set):
    assert may_make_a_set(pickle.dumps(value, 5)) is has_set


def test_what_a_library_drops_from_one_of_thousands_is_named(notebook, tmp_path):
    (tmp_path / "models.py").write_text("class Model:\n    def __getstate__(self): return {'n': 1}")
    make = f"""import sys; sys.path.append({str(tmp_path)!r})
from models import Model
rows = [Model() for _ in range(3000)]
rows[2500].fitted = [1]"""
    (saved,) = notebook.run(make, SAVE)
    assert "comes back without fitted" in str(notebook.run(load(saved))[0]["notices"])


@pytest.mark.parametrize("python", ROUTES)
def test_sets_of_every_history_keep_their_order(notebook, python):
    make = """import random
draw = random.Random(1)
kinds = [lambda: draw.randrange(50), lambda: draw.randrange(10**6), draw.random, lambda: str(draw.random())]
class Frozen(frozenset): pass
class Open(set): pass
sets = []
for _ in range(10_000):
    kind = draw.choice(kinds)
    items = {kind() for _ in range(draw.choice([2, 3, 5, 9, 40]))}
    for item in draw.sample(list(items), draw.choice([0, len(items) // 2, max(len(items) - 2, 0)])):
        items.remove(item)
    sets.append(draw.choice([items, frozenset(items)]))
sets, subclassed = sets[200:], [draw.choice([Frozen, Open])(items) for items in sets[:200]]
orders = [repr(list(items)) for items in sets + subclassed]
del kinds, kind"""
    check = """assert [repr(list(items)) for items in sets + subclassed] == orders
assert all(item in items and item in items | {None} for items in sets for item in items)"""
    assert move(notebook, make, check, python=python) == []


LONG_SETS = """import random
draw = random.Random(2)
class Open(set): pass
class Frozen(frozenset): pass
class Node:
    def __init__(self, n): self.n = n
    def __hash__(self): return self.n * 7919
    def __eq__(self, other): return self.n == other.n
kinds = [lambda n: n, lambda n: n << 20, lambda n: -n * 3, lambda n: n**5 * 7919, lambda n: (n, n / 7)]
for number, (kind, size) in enumerate((kind, size) for kind in kinds for size in (1001, 1228, 4914, 9000)):
    members = draw.sample([kind(n) for n in range(size)], size)
    globals()[f"set_{number}"] = [set, frozenset, Open, set, Frozen, frozenset, set][number % 7](members)
set_of_shared = set(edges := [(n, (n * 31,)) for n in range(3000)])
set_in_a_cycle, set_frozen_nodes = {Node(n) for n in range(1500)}, frozenset(map(Node, range(1500)))
next(iter(set_in_a_cycle)).peers = set_in_a_cycle
set_of_text, set_worn = {f"word {n}" for n in range(5000)}, {n * 24 for n in range(5000)}
set_worn -= {n * 72 for n in range(500)}
set_of_a_range = set(range(70_000))
inside = [Open(n * 40 for n in range(1200)), *([n] for n in range(40))]
set_inside = inside[0]
def orders():
    sets = {name: held for name, held in globals().items() if name.startswith("set_")}
    assert len(sets) == 27 and all(member in held for held in sets.values() for member in held)
    return {name: repr([getattr(member, "n", member) for member in held]) for name, held in sets.items()}
before = orders()
del kinds, kind, members"""


@pytest.mark.parametrize(("python", "how"), [("3.10", "pass"), ("3.14", "pass"), ("3.13", AS_IF_MANY)])
def test_long_sets_keep_their_order_and_go_on_as_they_would_have(notebook, python, how):
    grow = "set_14.update(range(0, 999_999, 999)); grown = repr(list(set_14))"
    saved, grown = notebook.run(how, LONG_SETS, SAVE, grow, save("grown"), python=python)
    check = "assert orders() == before and {*map(id, edges)} == {*map(id, set_of_shared)}"
    compare = ["here = grown", load(grown, replace=False), "assert here == grown"]
    notebook.run(load(saved), check, grow, *compare, python=python)


def test_a_long_set_finds_a_number_that_lay_behind_text_which_now_hashes_differently(notebook):
    make = """items = set(iter([*range(1300), *range(8183, 8192)]))
word = next(word for word in map(str, range(99)) if 2000 < hash(word) % 8192 < 8000)
slot = hash(word) % 8192
items.update([word, *range(slot + 1, slot + 10), slot + 8192])"""
    (saved,) = notebook.run(make, SAVE, python="3.10")
    check = "assert len(items) == 1320 and slot + 8192 in items and word in items"
    notebook.run(load(saved), check, python="3.14")


def test_a_members_hook_finds_all_that_a_long_set_holds_so_far(notebook):
    make = """class Watcher:
    def __hash__(self): return 4000
    def __setstate__(self, state):
        self.missed = sum(member not in state["items"] for member in list(state["items"]))
items, watcher = {hash((n,)) >> 8 for n in range(4800)}, Watcher()
watcher.items = items
items.add(watcher)
order = [member for member in items if member is not watcher]"""
    check = "assert watcher.missed == 0 and order == [member for member in items if member is not watcher]"
    assert move(notebook, make, check) == []


def test_paths_that_become_equal_in_a_move_are_in_a_set_once(notebook, tmp_path):
    make = f"""import os
there = {str(tmp_path / "wörk space 1")!r}
sets = [{{f"{{there}}/{{k}}-{{n}}" for n in range(1200)}} for k in range(30)]
for paths in sets:
    paths.update([os.getcwd() + path.removeprefix(there) for path in list(paths)[::60]])"""
    assert move(notebook, make, "assert {len(paths) for paths in sets} == {1200}") == []


@pytest.mark.parametrize("size", [1500, 40_000])
def test_a_set_that_fails_to_load_does_not_cost_the_next_its_order(notebook, size):
    make = f"""class Broken:
    def __init__(self): self.n = 1
    def __hash__(self): return {size + 100}
    def __setstate__(self, state): raise ValueError
a = {{*range({size}), Broken()}}
b = {{hash((n,)) >> 8 for n in range(4800)}}
order = list(b)"""
    assert move(notebook, make, "assert list(b) == order") == ["a"]


def test_a_set_whose_members_hash_differently_on_arrival_is_named(notebook):
    make = """few, many = {f"w{n}" for n in range(20)}, {f"w{n}" for n in range(5000)}
numbers = {n * 40 for n in range(5000)}"""
    (saved,) = notebook.run(make, SAVE, python="3.10")
    assert notebook.run(load(saved), python="3.10")[0]["notices"] == []
    (notice,) = notebook.run(load(saved), python="3.14")[0]["notices"]
    assert notice.startswith("few, many: this set comes back in another order")


@pytest.mark.parametrize("tail", ["12904, rows[5000]", "360, rows[5000]", "rows[9], 104, rows[5000]"])
def test_a_number_at_the_end_of_a_selection_is_not_taken_for_a_reference(notebook, tail):
    make = f"rows = [{{'id': n}} for n in range(30_000)]\nchosen = rows[1000:3048] + [{tail}]"
    assert move(notebook, make, f"assert chosen[2048:] == [{tail}]") == []


def test_restores_of_many_objects_in_cycles_do_not_pile_up(notebook):
    make = """import gc
class Node:
    def __init__(self, parent): self.parent, self.children = parent, []
root = Node(None)
root.children += [Node(root) for _ in range(40_000)]"""
    check = "assert sum(type(each).__name__ == 'Node' for each in gc.get_objects()) == 40_001"
    notebook.run(make, SAVE, *[load(0)] * 3, check)


def test_what_a_large_load_made_is_freed_when_it_is_deleted(notebook):
    make = "import gc, weakref\nclass Row: pass\nrows = {(n, Row()) for n in range(60_000)}"
    check = """gc.disable()
row = weakref.ref(next(iter(rows))[1])
del rows
assert row() is None"""
    assert move(notebook, make, check) == []


def test_a_set_that_a_hook_has_filled_keeps_the_hooks_own_members(notebook):
    make = """class Registry(set): pass
class Entry:
    def __setstate__(self, state):
        vars(self).update(state)
        self.added = self.n + 1000
        self.registry.add(self.added)
registry = Registry([1008, 2000, 3000])
registry.entry = entry = Entry()
entry.n, entry.registry = 8, registry
order = list(registry)"""
    check = "assert list(registry) == order and any(each is entry.added for each in registry)"
    assert move(notebook, make, check) == []


def test_a_set_never_takes_in_the_copies_of_its_numbers():
    """Pickle makes each number twice, in the set and in the note of its order. These have addresses alike."""
    pairs = [(float("8"), float("16")) for _ in range(100)]
    by_sum = {}
    for first, _ in pairs:
        for _, second in pairs:
            by_sum.setdefault(id(first) + id(second), []).append((first, second))
    own, copies, *_ = max(by_sum.values(), key=len)
    items = set(own)
    set_order.arrange(items, copies, *set_order.describe(items)[1])
    assert list(map(id, items)) == list(map(id, own))


@pytest.mark.parametrize("python", ROUTES)
def test_a_selection_may_hold_strangers_of_any_shape(notebook, python):
    make = """rows = [[n] for n in range(30_000)]
chosen = rows[10_000:]
loop, big = [], [bytes(200_000), *map(str, range(50_000))]
loop.append(loop)
chosen[101], chosen[5001], chosen[10_001] = loop, big, [range(3)]"""
    check = """assert chosen[101] is loop is loop[0] and chosen[5001] is big and chosen[10_001] == [range(3)]
assert sum(a is b for a, b in zip(chosen, rows[10_000:], strict=True)) == 19_997"""
    assert move(notebook, make, check, python=python) == []


AT_ITS_KEY = "recent[n] = n; del recent[n - SIZE]", "all(key == held for key, held in recent.items())"
IN_A_ROW = "recent.append(n); del recent[0]", "all(b - a == 1 for a, b in itertools.pairwise(recent))"
FOUND = (
    "recent.add(scattered(n)); recent.remove(scattered(n - SIZE))",
    "all(map(recent.__contains__, recent))",
)


@pytest.mark.parametrize(
    ("start", "change", "holds"),
    [
        ("dict(pairs)", *AT_ITS_KEY),
        ("type('Own', (dict,), {})(pairs)", *AT_ITS_KEY),
        ("collections.defaultdict(int, pairs)", *AT_ITS_KEY),
        ("collections.OrderedDict(pairs)", *AT_ITS_KEY),
        (
            "weakref.WeakValueDictionary(dict.fromkeys(range(SIZE), sys))",
            "recent[n] = sys; del recent[n - SIZE]",
            "list(recent) == list(range(min(recent), max(recent) + 1))",
        ),
        ("list(range(SIZE))", *IN_A_ROW),
        ("collections.deque(range(SIZE))", *IN_A_ROW),
        ("set(map(scattered, range(SIZE)))", *FOUND),
    ],
    ids=["dict", "subclass", "defaultdict", "OrderedDict", "weak", "list", "deque", "set"],
)
def test_a_long_container_that_a_thread_keeps_changing_is_from_one_moment(notebook, start, change, holds):
    make = f"""import collections, itertools, sys, threading, weakref
SIZE = 200_000
def scattered(n): return n * 2654435761 % 2**32
pairs = zip(range(SIZE), range(SIZE))
recent = {start}
del pairs
def renew():
    for n in itertools.count(SIZE): {change}
sys.setswitchinterval(1e-4)
threading.Thread(target=renew, daemon=True).start()"""
    assert move(notebook, make, f"assert len(recent) - SIZE in (0, 1) and {holds}") == []


def test_a_save_lets_a_thread_go_on_resizing_a_bytearray(notebook):
    make = """import threading
received, rounds = bytearray(20_000_000), []
def receive():
    while not rounds: received.append(1); del received[0]
    rounds.append('ended')
threading.Thread(target=receive, name='receiver', daemon=True).start()"""
    stop = """rounds.append('enough')
for each in threading.enumerate():
    if each.name == 'receiver': each.join()
assert rounds == ['enough', 'ended']"""
    (saved,) = notebook.run(make, SAVE, stop)
    assert saved["not_carried"] == []


@pytest.mark.parametrize(
    "change",
    [
        "frame[n] = float(n)",
        "frame.insert(0, n, float(n))",
        "frame.insert(2, n, n); del frame[frame.columns[-1]]",
        "frame[n % 20] = float(n % 20) if n % 3 else n % 20",
    ],
    ids=["added", "inserted", "renewed", "replaced"],
)
def test_a_frame_whose_columns_a_thread_keeps_changing_has_each_under_its_label(notebook, change):
    make = f"""import itertools, sys, threading, warnings, pandas as pd
warnings.simplefilter("ignore")
frames = [pd.DataFrame({{n: float(n) for n in range(20)}}, index=range(1000)) for _ in range(10)]
def work():
    for n, frame in itertools.product(range(20, 2000), frames): {change}
sys.setswitchinterval(1e-5)
threading.Thread(target=work, daemon=True).start()"""
    check = "assert all(frame.shape[1] >= 20 and (frame == frame.columns).all(axis=None) for frame in frames)"
    assert move(notebook, make, check) == []


def test_frames_that_share_memory_are_saved_alike_beside_a_thread(notebook):
    make = """import threading, pandas as pd
def table():
    days = pd.date_range('2020', periods=3, tz='UTC')
    return pd.DataFrame({'a': 1.0, 's': 't', 'c': pd.Categorical([*'xyx']), 'd': days, 'b': 2.0})
frame, empty = table(), pd.DataFrame()
part, column = frame[:2], frame['a']
threading.Thread(target=lambda: threading.Event().wait(), daemon=True).start()"""
    check = """pd.testing.assert_frame_equal(frame, table())
frame.iloc[0, 0] = 5
assert empty.empty and part.equals(table()[:2]) and column.equals(table()['a'])"""
    assert move(notebook, make, check) == []
