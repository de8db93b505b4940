"""Libraries that Fabric has never heard of: their settings arrive, or are named."""

import pytest

from fabric_kernel.common.state.library.artifacts import in_workspace
from tests.common.state.steps import SAVE, load

LIBRARY = """
import contextvars, ctypes, enum, logging, mmap, os, random, threading

OPTIONS, FORMATS, FONTS, _cache = {"join": "inner"}, {}, ["built-in"], {}
_mode, _noise, _login = contextvars.ContextVar("mode", default="eager"), random.Random(), None
_threads, _fast, _palette = ctypes.c_int(1), ctypes.c_int(0), ctypes.create_string_buffer(9)

class Context:
    __slots__ = ("bits",)
    digits = property(lambda self: self.bits // 3, lambda self, digits: setattr(self, "bits", digits * 3))

context = Context()
context.digits = 15
MODE_AT_LOAD = []

def set_options(**options): OPTIONS.update(options); _cache["lock"] = threading.Lock()
def register_format(function): FORMATS[function.__name__] = function; return function
def addfont(name): FONTS.append(name)
def use_mode(name, checked=True): _mode.set(name)
def seed(number): _noise.seed(number)
def set_verbosity(): logging.getLogger("sample").setLevel(5)
def set_threads(count): _threads.value = count
def get_threads(): return _threads.value
def enable_fast_math(): _fast.value += 1
def set_palette(name): _palette.value = name.encode()
def setup_workers(): OPTIONS["workers"] = (n for n in "a")
def configure_login(): global _login; _login = {"token": "read-from-a-file-" + "0123"}
_local = threading.local()
def runs():
    if getattr(_local, "value", (0, 0))[1] != os.getpid():
        _local.value = [], os.getpid()
    return _local.value[0]
def start_run(name): runs().append(name)
def language(name): OPTIONS["language"] = name
class Day(enum.IntEnum): MONDAY, SUNDAY = 0, 6
_week, _loud, _strict, _bound, PARTS = Day.MONDAY, True, False, {}, {}
def week_starts(day): global _week; _week = day
def quiet(): global _loud; _loud = False
def strict(on): global _strict; _strict = on
def bind(**values): [_bound.setdefault(key, contextvars.ContextVar(key)).set(values[key]) for key in values]
def component(function): PARTS[len(PARTS)] = [{"call": function}]; return function
class Theme: dark = False
_THEME, TAGS, _state = None, {}, threading.local()
def theme():
    global _THEME
    return (_THEME := _THEME or Theme())
class _Sentinel: name = ""
DEFAULTS = {"jobs": _Sentinel()}
class worker_backend:
    def __init__(self, name): _state.config = {**DEFAULTS, "name": name}
class Tagging(type):
    def __init__(cls, name, bases, body): TAGS.update({body["tag"]: cls} if "tag" in body else {})
class Tagged(metaclass=Tagging): pass
import sample_shelf
loaders = sample_shelf.Shelf()
def loader(function): sample_shelf.ALL[function.__name__] = function; return function
def set_labels(chart, title): chart.title = title
def compute(key): _cache[key] = OPTIONS["last"] = (n for n in "a")

class Number:
    def __reduce__(self): return load_number, ()
def load_number():
    MODE_AT_LOAD.append(context.digits)
    return Number()

class Index:
    def __init__(self): self.handle = [1, 2]
    def __len__(self): return len(self.handle)
    def __getstate__(self): return {"version": 1}
    def __setstate__(self, state): self.handle = []

class Chart:
    def __init__(self): self.title, self.callbacks, self._cache = "t", [print], [1]
    def __getstate__(self): return {"title": self.title}

class Formula:
    def __init__(self): self.terms = ["x"]
    def __getstate__(self): raise NotImplementedError

class Table:
    def __init__(self, path): self.__setstate__({"path": path})
    def __getstate__(self): return {"path": self.path}
    def __setstate__(self, state):
        with open(state["path"], "rb") as file:
            self.path, self.rows = state["path"], mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

class Registry:
    def __init__(self): self.Unit = type("Unit", (Unit,), {"registry": self})
class Unit:
    def __reduce__(self): return Unit, ()
"""


@pytest.fixture
def start(tmp_path):
    """The first cell, which imports a library from outside the workspace."""
    (tmp_path / "libraries").mkdir()
    (tmp_path / "libraries" / "sample.py").write_text(LIBRARY)
    (tmp_path / "libraries" / "sample_shelf.py").write_text("ALL = {}\nclass Shelf: pass")
    return f"import sys\nsys.path.append({str(tmp_path / 'libraries')!r})\nimport sample"


def test_settings_arrive_through_two_moves_however_they_were_made(notebook, start):
    cells = [
        "from sample import context\ncontext.digits = 50; sample.set_options(join='outer')",
        "@sample.register_format\ndef shout(text): return text.upper() + END\nEND = '!'",
        "def prepare():\n    from sample import addfont\n    addfont('Orchard'); sample.set_threads(2 + 1)",
        "%%time\nprepare()\nsample.enable_fast_math()",
        "if True:\n    sample.use_mode('la' + 'zy'); sample.set_verbosity()\nsample.seed(4)",
        "sample.runs()\nrun = sample.start_run('first')",
        "first, number = sample._noise.random(), sample.Number()\nsample.compute(1)",
        "sample.language('fr'); chart = sample.Formula(); sample.set_labels(chart, 't')",
    ]
    check = """import logging, random
assert sample.OPTIONS == {"join": "outer", "language": "fr"} and 1 not in sample._cache
assert sample.FORMATS["shout"]("a") == "A!"
assert context is sample.context and context.digits == 50 and sample.MODE_AT_LOAD == [50]
assert sample.FONTS == ["built-in", "Orchard"] and sample.get_threads() == 3 and sample._fast.value == 1
assert sample._mode.get() == "lazy" and logging.getLogger("sample").level == 5
assert sample.runs() == ["first"]
twin = random.Random(4)
assert [first, sample._noise.random()] == [twin.random(), twin.random()]"""
    (saved,) = notebook.run(start, *cells, SAVE)
    first, saved = notebook.run(load(saved), SAVE)
    (second,) = notebook.run(load(saved), check)
    assert first["notices"] == second["notices"] == second["not_carried"] == []


def test_a_call_with_no_telling_name_counts_by_what_it_leaves(notebook, start):
    cells = [
        "sample.week_starts(sample.Day.SUNDAY); sample.strict(False); _ = sample.strict(True)",
        "def prepare():\n    sample.quiet()\n    sample.set_threads(2)\nprepare()",
        "try: sample.bind(run='a')\nexcept KeyError: pass",
        "@sample.component\ndef double(n): return 2 * n",
    ]
    check = """assert (sample._week, sample._strict, sample._loud) == (6, True, False)
assert sample._bound["run"].get() == "a" and sample.PARTS[0][0]["call"] is double"""
    (saved,) = notebook.run(start, *cells, SAVE)
    assert notebook.run(load(saved), check)[0]["notices"] == []


def test_settings_are_found_wherever_a_library_keeps_them(notebook, start):
    cells = [
        "sample.theme().dark = True; handle = sample.worker_backend('threads')",
        "for name, value in {'digits': 40}.items(): setattr(sample.context, name, value)",
        "class Point(sample.Tagged): tag = '!point'",
        "@sample.loader\ndef read(): pass",
        "open('prepare.py', 'w').write('import sample as s; s.set_options(join=None)')\n%run prepare.py",
    ]
    check = """assert sample.theme().dark and sample.context.digits == 40 and sample.TAGS == {"!point": Point}
assert sample._state.config == {"jobs": sample.DEFAULTS["jobs"], "name": "threads"}
assert sample.sample_shelf.ALL == {"read": read} and sample.OPTIONS == {"join": None}"""
    (saved,) = notebook.run(start, *cells, SAVE)
    assert notebook.run(load(saved), check)[0]["notices"] == []


def test_settings_that_no_statement_shows_arrive_through_two_moves(notebook, start):
    cells = [
        "import threading\ndef prepare(): sample.set_threads(6); sample.set_options(join='left')",
        "go = threading.Event()",
        "thread = threading.Thread(target=lambda: (go.wait(), prepare())); thread.start()",
        "go.set(); thread.join(); del thread",
        "line = 'sample.set_verbosity()'; exec(line)",
        "old = sample.strict(True)\nfor day in [sample.Day.SUNDAY]: sample.week_starts(day)",
        "run = exec; run('sample.context.digits = 70; sample.language(\"fr\")')",
        "bits = 210; sample.compute(1)",
    ]
    check = """assert (sample.get_threads(), sample._strict, sample._week) == (6, True, 6)
assert sample.OPTIONS == {"join": "left", "language": "fr"} and sample.context.digits == 70
assert sample.logging.getLogger("sample").level == 5"""
    (saved,) = notebook.run(start, *cells, SAVE)
    first, saved = notebook.run(load(saved), SAVE)
    assert notebook.run(load(saved), check)[0]["notices"] == first["notices"] == []
    notebook.run(start, SAVE, "old = sample.strict(True)", load(0), "assert not sample._strict")


def test_what_may_be_a_setting_that_no_statement_shows_is_named(notebook, start):
    cells = ["old = sample.quiet()", "done = list(map(lambda name: sample.set_palette(name), ['deep']))"]
    (saved,) = notebook.run(start, *cells, SAVE)
    palette, loud = notebook.run(load(saved))[0]["notices"]
    assert "sample.set_palette()" in palette and "sample._loud" in loud


def test_a_librarys_own_bookkeeping_is_neither_carried_nor_named(notebook, start):
    cells = [
        "def work(): vars(sample).update({'_we' + 'ek': 7**9000})\n"
        "def fill(): vars(sample)['PARTS'].update(dict.fromkeys(range(500), 500))",
        "done = work(), fill()",
    ]
    (saved,) = notebook.run(start, *cells, SAVE)
    assert notebook.run(load(saved), "assert sample._week == 0 and not sample.PARTS")[0]["notices"] == []


def test_what_cannot_arrive_is_named_and_a_login_stays_behind(notebook, start):
    cells = ["sample.set_palette('deep')", "sample.setup_workers()", "sample.configure_login()"]
    (saved,) = notebook.run(start, *cells, SAVE)
    palette, login, workers = notebook.run(load(saved), "assert sample._login is None")[0]["notices"]
    assert "sample.set_palette()" in palette and "sample.setup_workers" in workers and "secret" in login
    assert not any(b"read-from-a-file-0123" in path.read_bytes() for path in notebook.store.iterdir())


def test_a_restore_takes_back_later_settings_or_names_them(notebook, start):
    later = "sample.set_options(join='left', new=1); sample.addfont('B'); sample.set_threads(8)"
    check = "assert sample.OPTIONS == {'join': 'outer'} and sample.FONTS == ['built-in', 'A']"
    first = "sample.set_options(join='outer'); sample.addfont('A')"
    _, report = notebook.run(start, first, SAVE, later, load(0), check)
    assert report["notices"] == [
        "Still in effect, though newer than the snapshot: library setting (sample.set_threads)."
    ]


def test_objects_that_their_library_pickles_badly_arrive_whole_or_are_named(notebook, start, tmp_path):
    (cached := tmp_path / "rows.bin").write_text("1,2,3")
    made = f"""%env TMPDIR={tmp_path}
index, chart, formula = sample.Index(), sample.Chart(), sample.Formula()
table, units = sample.Table({str(cached)!r}), sample.Registry()
meter = units.Unit()"""
    (saved,) = notebook.run(start, made, SAVE)
    cached.unlink()
    check = "assert formula.terms == ['x'] and table.rows[:] == b'1,2,3' and type(meter) is units.Unit"
    (report,) = notebook.run(load(saved), check)
    assert [(lost["name"], lost["reason"]) for lost in report["not_carried"]] == [
        ("index", "its Index has 2 items, and its own pickling brings back 0")
    ]
    assert report["notices"] == [
        "chart: its Chart comes back without callbacks, which its own pickling drops."
    ]


def test_a_class_with_a_compiled_metaclass_and_a_relation_move_twice(notebook):
    setup = """import duckdb, msgspec
class Order(msgspec.Struct, rename='camel'):
    item_name: str
    def price(self): return RATE
order, RATE, con = Order('tea'), 2, duckdb.connect()
con.execute('create table sales as select range as amount from range(10)')
large = con.sql('select amount from sales').filter('amount > 7')"""
    check = """RATE = 3
assert msgspec.json.encode(order) == b'{"itemName":"tea"}' and type(order) is Order and order.price() == 3
con.execute('insert into sales values (20)')
assert large.sum('amount').fetchall() == [(37,)]"""
    (saved,) = notebook.run(setup, SAVE)
    _, saved = notebook.run(load(saved), SAVE)
    notebook.run(load(saved), check)


def test_an_ordinary_notebook_gets_no_notice_and_keeps_its_font(notebook):
    setup = """import shutil, matplotlib, matplotlib.pyplot as plt, numpy as np, pandas as pd, sklearn
from matplotlib import font_manager
from sklearn.linear_model import LinearRegression
matplotlib.use('agg'); plt.style.use('ggplot'); plt.rcParams['font.size'] = 9; np.random.seed(0)
pd.set_option('display.max_rows', 5); pd.options.display.width = 90; sklearn.set_config(display='text')
frame = pd.DataFrame({'a': [1, 2], 'b': [2, 3]}).set_index('a')
frame['c'] = np.add(frame.b, 1)
model = LinearRegression().set_params(positive=True).fit(frame, frame.b)
figure, axes = plt.subplots(); axes.set_title('t'); plt.setp(axes, xlabel='x')
matplotlib.colors.get_named_colors_mapping()['b'] = '#ff0000'
shutil.copy(matplotlib.get_data_path() + '/fonts/ttf/cmr10.ttf', 'own.ttf')
font_manager.fontManager.addfont('own.ttf')"""
    needs = ["scikit-learn"]
    (saved,) = notebook.run(setup, SAVE, needs=needs)
    check = "assert font_manager.fontManager.ttflist[-1].fname.endswith('own.ttf')"
    check += "; assert matplotlib.colors.to_hex('b') == '#ff0000'"
    assert notebook.run(load(saved), check, needs=needs)[0]["notices"] == []


def test_a_setting_keeps_the_markers_that_its_library_knows_by_identity(notebook):
    (saved,) = notebook.run(
        "import joblib; joblib.parallel_config('threading', n_jobs=3);", SAVE, needs=["joblib"]
    )
    notebook.run(load(saved), "assert joblib.Parallel().n_jobs == 3", needs=["joblib"])


def test_what_comes_back_a_little_different_is_named(notebook):
    cells = [
        "import io, sys, numpy as np\nclass Node: pass\nnodes, words = {Node(), Node()}, {'a', 'b'}",
        "table = np.zeros(2, 'i4,f4'); row = table[0]; alone = table.copy()[0]",
        "texts = np.array(['a', 'b'], np.dtypes.StringDType()); tail = texts[1:]",
        "fixed = np.zeros(4); part = fixed[1:]; fixed.flags.writeable = False",
        "sys.stderr = io.StringIO()",
    ]
    (saved,) = notebook.run(*cells, SAVE, needs=["numpy"])
    subjects = sorted(notice.partition(": ")[0] for notice in saved["notices"])
    assert subjects[1:] == ["nodes", "part", "row, tail"] and "sys.stderr" in subjects[0]


def test_finished_progress_bars_get_no_notice(notebook):
    setup = "import gc\nfrom tqdm.notebook import tqdm\ntotal = sum(tqdm(range(3)))\ngc.collect();"
    (saved,) = notebook.run(setup, SAVE, needs=["tqdm", "ipywidgets"])
    report, _ = notebook.run(load(saved), SAVE, needs=["tqdm", "ipywidgets"])
    assert report["notices"] == []


def test_artifacts_of_a_project_that_is_elsewhere_go_into_the_workspace(tmp_path, monkeypatch):
    workspace, stored = tmp_path / "here", f"{tmp_path}/laptop/churn/notebooks/mlruns/1/a"
    workspace.mkdir()
    monkeypatch.chdir(workspace)
    assert in_workspace(stored, str(workspace)) == f"{workspace}/mlruns/1/a"
    (workspace / "notebooks" / "mlruns").mkdir(parents=True)
    assert in_workspace(stored, str(workspace)) == f"{workspace}/notebooks/mlruns/1/a"
    for elsewhere in (f"{tmp_path}/mlruns/1", f"{tmp_path}/gone/store"):
        assert in_workspace(elsewhere, str(workspace)) == elsewhere
