import json
import shutil
from pathlib import Path

import pytest

from tests.common.state.steps import SAVE, load, save
from tests.support.pythons import VERSION_WITH_LIBRARIES

API = "from fabric_kernel.common import state\nshell = get_ipython()"


def digests(saved):
    return {name: variable["digest"] for name, variable in saved["variables"].items()}


def test_a_loss_is_named_with_its_reason_and_its_cell(notebook):
    cell = "%%time\nfeeds = {'a': (i for i in range(3))}"
    broken = "class Bad:\n    def __reduce__(self):\n        return int, ('x',)\nbad = Bad()"
    (saved,) = notebook.run("import json", cell, broken, "feeds['b'] = 1", SAVE)
    (report,) = notebook.run(load(saved))
    feeds, bad = report["not_carried"]
    assert (feeds["cell"], feeds["source"], bad["cell"], bad["source"]) == (2, cell, 3, broken)
    assert feeds["reason"].startswith("it holds a generator") and "ValueError" in bad["reason"]
    assert (
        report["carried"] == ["json", "Bad"] and "bad" in report["announced"] and "json" in saved["modules"]
    )


@pytest.mark.parametrize("others", [0, 5000])
def test_a_name_is_traced_to_its_cell_however_it_was_bound(notebook, others):
    first = f"""globals().update((f'v{{n}}', n) for n in range({others}))
spelled = declared = dynamic = again = None
def feed(): yield
def rebind():
    global declared
    declared = feed()
def add(): globals()['ad' + 'ded'] = feed()"""
    cells = [
        "spelled = feed()",
        "rebind()",
        "add(); del again; again = 1",
        "globals()['dyna' 'mic'] = feed()",
    ]
    (saved,) = notebook.run(first, *cells, "again = feed(); 5", "print(spelled, declared)", SAVE)
    origins = {lost["name"]: lost["cell"] for lost in saved["not_carried"]}
    assert origins == {"spelled": 2, "declared": 3, "added": 4, "dynamic": 5, "again": 6}


def test_code_without_source_never_reaches_another_python(notebook):
    (saved,) = notebook.run(
        "hidden = eval(bytes.fromhex('6c616d6264613a2031').decode())", SAVE, python="3.12"
    )
    notebook.run(load(saved), "assert hidden() == 1", python="3.12")
    (report,) = notebook.run(load(saved), python="3.14")
    assert "only move to another Python 3.12" in report["not_carried"][0]["reason"]


def test_digests_follow_values_and_nothing_else(notebook):
    setup = """import numpy as np
class C:
    def f(self): ...
shared, c, d = [1], [{'k': 1}], 5
a, b, e = [shared, np.zeros(9000)], {'s': shared, 'w': {'x', 'y', 'z'}}, [c[0], C()]"""
    steps = SAVE, SAVE, "a[1][-1] = 1\nc.append(2)", SAVE, "shared.append(2)", SAVE
    first, *later = map(digests, saves := notebook.run(setup, *steps))
    changed = [{name for name in first if first[name] != each[name]} for each in later]
    assert changed == [set(), {"a", "c"}, {"a", "b", "c", "shared"}] and saves[1]["new_bytes"] == 0
    assert digests(notebook.run(load(saves[0]), SAVE, python="3.13")[1]) == first


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("x = [{'id': i, 'name': f'user {i}'} for i in range(100_000)]", "x.insert(0, {'other': [1]})"),
        ("x = [[101, *range(i, i + 20), 0] for i in range(50_000)]", "x.insert(0, [101])"),
        ("x = {i * 5 for i in range(500_000)}", "x.add(1)"),
        ("x = [i / 3 for i in range(500_000)]", "x.insert(0, 'header')"),
        ("x = {f'key {i}': i for i in range(200_000)}", "del x['key 0']"),
        (
            "import pandas, numpy\nx = pandas.DataFrame(numpy.random.rand(20_000, 50))",
            "x.insert(0, 'new', 1.0)",
        ),
    ],
)
def test_a_small_change_stores_little_even_after_a_move(notebook, setup, change):
    needs = ["pandas"] if "pandas" in setup else []
    (first,) = notebook.run(setup, SAVE, needs=needs)
    _, second = notebook.run(load(first), change, SAVE, needs=needs)
    assert second["new_bytes"] < first["bytes"] / 8


def test_thousands_of_frozen_keys_and_models_keep_their_hashes_and_aliases(notebook):
    setup = """import dataclasses, pydantic
@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    number: int
    owner: object = dataclasses.field(default=None, compare=False)
class Row(pydantic.BaseModel):
    number: int
    note: str = ''
rows = {Key(n): Row(number=n) for n in range(3000)}
one, cycle = rows[Key(7)], {}
cycle.update({Key(n, cycle): n for n in range(3000)})"""
    check = """assert rows[Key(7)] is one and one.model_fields_set == {'number'} and len(rows) == 3000
assert cycle[Key(9)] == 9 and next(iter(cycle)).owner is cycle"""
    (saved,) = notebook.run(setup, SAVE, needs=["pydantic"])
    notebook.run(load(saved), check, needs=["pydantic"])


@pytest.mark.parametrize("python", ["3.10", "3.14"])
def test_parts_of_large_graphs_are_still_shared_with_other_variables(notebook, python):
    make = """class Node:
    def __init__(self, depth, parent):
        self.parent, self.tags = parent, {"a", "b"} if depth == 8 else ()
        self.children = [Node(depth - 1, self) for _ in range(3 * bool(depth))]
first, second = Node(8, None), Node(8, None)
second.children[0].tags = first.children[2].children
parts = [first.children[1], first.children[1].children, first.tags, second.children[2].children[0]]"""
    check = """assert parts[0] is first.children[1] and parts[1] is parts[0].children
assert parts[2] is first.tags
assert parts[3].parent.parent is second and second.children[0].tags is first.children[2].children"""
    (saved,) = notebook.run(make, SAVE, python=python)
    notebook.run(load(saved), check, python=python)


def test_thousands_of_expressions_and_xml_elements_keep_their_hashes_and_aliases(notebook):
    make = """import sympy, xml.etree.ElementTree as xml
s, f = sympy.Symbol("s", positive=True), sympy.Function("f")
terms, root = {(s + n) ** 2 / f(s + sympy.pi): n for n in range(1500)}, xml.Element("root")
for n in range(3000): xml.SubElement(root, "row", n=str(n)).text = "t"
last, term = root[-1], next(iter(terms))"""
    check = """assert terms[(s + 7) ** 2 / f(s + sympy.pi)] == 7 and terms[term] == 0 and s.is_positive
assert last is root[2999] and xml.tostring(last) == b'<row n="2999">t</row>'"""
    (saved,) = notebook.run(make, SAVE)
    assert notebook.run(load(saved), check)[0]["not_carried"] == []


def test_restoring_in_the_same_kernel_undoes_later_cells(notebook):
    before = "import os, sys\nkept = [1]\nos.environ['MODE'] = 'a'\nkept"
    after = "kept.append(2)\ny = open = 1\nos.environ.update(MODE='b', OTHER='c')\nsys.path += ['/x']\n7"
    check = """
assert kept == [1] and _ is kept and list(Out) == [1] and not {'y', '_2'} & set(globals())
assert callable(open)
assert os.environ['MODE'] == 'a' and 'OTHER' not in os.environ and '/x' not in sys.path"""
    notebook.run(before, SAVE, after, load(0), check)


def test_a_restore_never_takes_a_name_from_under_a_thread(notebook):
    make = """import os, sys, threading
class Slow:
    def __reduce__(self): return eval, ("__import__('sys').visit()",)
class Bad:
    def __reduce__(self): return int, ('x',)
slow, bad, readings = Slow(), Bad(), [1]"""
    # The thread reads `readings` while `slow` is being loaded, which comes first.
    start = """later, readings = 1, [2]
def watch(asked, seen):
    asked.wait()
    seen.put(globals().get('readings'))
def begin():
    import queue
    asked, seen = threading.Event(), queue.Queue()
    sys.visit = lambda: asked.set() or seen.get()
    threading.Thread(target=watch, args=(asked, seen)).start()
begin()"""
    check = "assert (slow, readings) == ([2], [1]) and not {'later', 'bad'} & set(globals())"
    _, report = notebook.run(make, SAVE, start, load(0), check)
    assert [lost["name"] for lost in report["not_carried"]] == ["bad"]


def test_chosen_names_merge_without_the_process_or_the_rest_of_an_array(notebook):
    setup = "import numpy\n%env MODE=a\nrow = numpy.ones((999, 999))[0]\nf = lambda: RATE\nRATE = 1"
    (saved,) = notebook.run(setup, save("row", "f"))
    check = "import os\nassert f() == 2 and row.sum() == 999 and 'MODE' not in os.environ"
    notebook.run("RATE = 2", load(saved, replace=False), check)
    assert saved["bytes"] < 20_000 and saved["modules"] == ["numpy"]


def test_secrets_stay_out_of_the_store_and_are_named(notebook):
    (notebook.workspace / ".env").write_text("export REGION=from-dotenv\n")
    cell = """import os
os.environ.update(MY_API_KEY="typed-secret", REGION="from-dotenv", TOKENIZERS_PARALLELISM="no")
os.environ.update(DB="postgres://me:hunter22@db/x", COPY="x" + os.environ["GIVEN"])
def f(): return 1
lost = (i for i in "")"""
    track = {"do": "track", "secret_names": ["GIVEN"]}
    (saved,) = notebook.run(track, cell, SAVE, environment={"GIVEN": "forwarded-value"}, tracked=False)
    everything = json.dumps(saved).encode() + b"".join(path.read_bytes() for path in notebook.store.iterdir())
    assert not [
        text for text in (b"typed-secret", b"from-dotenv", b"hunter22", b"forwarded-v") if text in everything
    ]
    assert saved["notices"][0].endswith("left out: MY_API_KEY, REGION, DB, COPY.")
    notebook.run(
        load(saved), "assert f() and os.environ['TOKENIZERS_PARALLELISM'] and 'DB' not in os.environ"
    )


def test_cells_from_before_tracking_or_outside_history_are_carried(notebook):
    early = (
        "import os\nos.environ['MODE'] = 'a'\nf = lambda: 1\nlost = (i for i in '')",
        "%%time\ndef g(): return 2",
    )
    silent = {"do": "cell", "text": "def h(): return 3", "store_history": False}
    (saved,) = notebook.run(*early, {"do": "track"}, silent, SAVE, tracked=False)
    notebook.run(load(saved), "assert f() + g() + h() == 6 and os.environ['MODE'] == 'a'", python="3.13")
    assert saved["not_carried"][0]["cell"] == 1


def test_a_save_interrupted_anywhere_leaves_all_as_it_was(notebook):
    interrupt_everywhere = """
def attempt():
    import gc, sys, warnings
    filters, whole = warnings.filters[:], state.save(shell, shell.store)["variables"]
    for moment in range(1, 10**6, 53):
        calls, raised = iter(range(moment)), []
        def interrupt(frame, event, argument):
            if event == "call" and frame.f_code.co_name[0] != "<" and next(calls, None) is None:
                if not frame.f_code.co_flags & 0x20 and frame.f_code.co_name != "__exit__":
                    raised.append(frame.f_code.co_name)
                    raise KeyboardInterrupt
        gc.enable()
        try:
            sys.setprofile(interrupt)
            saved = state.save(shell, shell.store)
        except KeyboardInterrupt:
            assert gc.isenabled() and warnings.filters == filters
        else:
            assert not raised and moment > 500 and saved["variables"] == whole
            return
        finally:
            sys.setprofile(None)
"""
    data = "class A:\n    def __reduce__(self):\n        return A, ()\nrows = [[A()] for _ in range(40)]"
    notebook.run(API, data, interrupt_everywhere, "attempt()")


def test_failures_of_the_store_and_newer_formats_are_not_blamed_on_variables(notebook):
    check = """
import pytest, types
def full(data):
    raise OSError(28, "No space left")
big = bytes(99_999)
with pytest.raises(OSError):
    state.save(shell, types.SimpleNamespace(put=full))
with pytest.raises(Exception, match="Upgrade fabric-kernel"):
    state.load(shell, {"format": 2}, None)
assert big"""
    notebook.run(API, check)


def test_tensors_of_a_missing_gpu_land_on_the_cpu_with_a_notice(notebook):
    pytest.importorskip("torch")
    # With no GPU to save from, this reducer describes a storage as the real one does on a GPU.
    setup = """
import torch
from fabric_kernel.common.state.kinds import tensors
from fabric_kernel.common.state.recipes import Recipe, reducer
@reducer("torch.UntypedStorage")
def on_gpu(saving, storage):
    return Recipe(tensors.new_storage, 8, bytes(tensors._bytes_of(storage)), device)
weights, device = torch.ones(2), torch.device("cuda:7")"""
    (saved,) = notebook.run(setup, save("weights", "device"), needs=["torch"])
    check = "assert weights.tolist() == [1, 1] and weights.device == device and device.type == 'cpu'"
    (report,) = notebook.run(load(saved), check, needs=["torch"])
    assert report["notices"] == ["weights, device: moved to the CPU, as there is no cuda:7 device here."]


@pytest.mark.parametrize(
    "fixture", sorted(Path(__file__).parent.glob("format-1*")), ids=lambda path: path.name
)
def test_state_saved_in_format_1_still_loads(notebook, fixture):
    shutil.copytree(fixture, notebook.store, dirs_exist_ok=True)
    saved = json.loads((fixture / "saved.json").read_text())
    (report,) = notebook.run(load(saved), *saved["checks"])
    assert report["not_carried"] == report["notices"] == []


def test_what_comes_back_different_is_named(notebook):
    cells = ["(i for i in 'a')", "import numpy as np, os, polars as pl\npaths = [os.path.abspath('a')]"]
    cells += ["array, frame = np.array(paths), pl.DataFrame({'p': paths})"]
    (notebook.workspace / "intact.py").write_text("class A:\n    def f(self): return 1")
    (notebook.workspace / "edited.py").write_text("def f(): return 1")
    cells += ["import edited, intact\nopen('edited.py', 'a').write('0')\nurl = 'sqlite:///' + paths[0]"]
    cells += ["udf = pl.col('a').map_elements(lambda v: v)"]
    (saved,) = notebook.run(*cells, SAVE)
    (report,) = notebook.run(load(saved), python=VERSION_WITH_LIBRARIES)
    notices = "\n".join(report["notices"])
    assert "Out[1] was left out, as it is a generator" in notices and "array, frame: paths" in notices
    assert "paths: paths in the workspace now begin" in notices and "url: text or code still" in notices
    assert "The module edited was edited" in notices and "module intact" not in notices
    assert [lost["name"] for lost in report["not_carried"]] == ["udf"]


def test_a_restore_undoes_later_settings_and_names_later_patches(notebook):
    later = """import numpy as np, shlex
os.mkdir('d'); os.chdir('d'); os.environ['LATER'] = '1'; sys.path.append('lib')
np.set_printoptions(precision=1); shlex.quote = str"""
    check = """import numpy as np
assert (os.getcwd(), dict(os.environ), sys.path) == before and np.get_printoptions()['precision'] == 8"""
    first = "import os, sys\nbefore = os.getcwd(), dict(os.environ), sys.path[:]"
    _, report = notebook.run(first, SAVE, later, load(0), check)
    assert report["notices"] == ["Still in effect, though newer than the snapshot: patch (shlex.quote)."]


def test_a_file_in_the_workspace_never_stands_in_for_a_library(notebook):
    setup = """import csv, numpy, os, sys
values, rows = numpy.arange(3), csv.reader(['a'])
sys.path.insert(0, os.getcwd())
for name in ('numpy', 'csv'):
    open(f'{name}.py', 'w').write('raise SystemExit')"""
    (saved,) = notebook.run(setup, SAVE)
    notebook.run(load(saved), "assert values.sum() == 3 and next(rows) == ['a']")


def test_a_plotly_figure_keeps_its_arrays_traces_and_order(notebook):
    setup = """import numpy as np, plotly.graph_objects as go
chart = go.Figure(go.Scatter(x=np.arange(3.0))).update_layout(width=300, title='t')
trace, text = chart.data[0], chart.to_json()"""
    (saved,) = notebook.run(setup, SAVE)
    check = "assert chart.to_json() == text and trace.x.sum() == 3\ntrace.name = 'n'"
    notebook.run(load(saved), check, "assert chart.to_dict()['data'][0]['name'] == 'n'")


def test_hashes_of_text_are_named_only_where_they_change_and_matter(notebook):
    (plain,) = notebook.run("words = ['a']", SAVE, python="3.10")
    (hashed,) = notebook.run("bucket = hash('a') % 7", SAVE, python="3.10")
    assert notebook.run(load(hashed), python="3.10")[0]["notices"] == []
    quiet, named = (notebook.run(load(saved))[0]["notices"] for saved in (plain, hashed))
    assert quiet == [] and "PYTHONHASHSEED" in named[0]


def test_the_time_zone_and_a_pinned_variable_follow_through_a_machine_that_has_them_too(notebook):
    home = {"TZ": "JST-9", "THREADS": "1", "MODE": "fast", "REGION": "north"}
    setup = """import os, time
time.tzset()
os.environ['THREADS'] = '1'; os.environ.update(MODE='fast'); os.environ.setdefault('REGION', 'x')
def never_called(): os.environ['REGION'] = 'south'"""
    (saved,) = notebook.run(setup, SAVE, environment=home)
    _, saved = notebook.run(load(saved), SAVE, environment={"MODE": "fast"})
    check = """assert time.localtime(0).tm_hour == 9
assert [os.environ.get(name) for name in ('THREADS', 'MODE', 'REGION')] == ['1', 'fast', None]"""
    assert notebook.run(load(saved), check)[0]["notices"] == []


def test_a_load_error_is_shown_whole(notebook):
    setup = "class R:\n    def __reduce__(self): return open, ('gone/' * 60 + 'end.arrow',)\nr = R()"
    (saved,) = notebook.run(setup, SAVE)
    assert "gone/" * 60 + "end.arrow" in notebook.run(load(saved))[0]["not_carried"][0]["reason"]
