"""Commands, code and files in one sandbox, through the blocking class."""

import base64
import inspect
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fabric_kernel import AsyncSandbox, FabricError, Sandbox
from fabric_kernel.errors import KernelDiedError, NotFoundError, SandboxTimeoutError, UsageError
from fabric_kernel.sandbox.shell import KeptOutput
from fabric_kernel.testing.faults import SEGFAULT
from tests.support.needs import need_program
from tests.support.notebook import until


@pytest.fixture(autouse=True)
def fabric_home(module_home):
    return module_home


@pytest.fixture(scope="module")
def box(module_home):
    need_program("bwrap")
    with Sandbox.create("local --env FROM_FLAG=1", env={"FROM_KEYWORD": "2"}) as box:
        yield box


def sleepers(box, seconds):
    return box.exec(f"grep -la 'sleep.{seconds}' /proc/[0-9]*/cmdline".replace(".7", ".[7]")).stdout.split()


def test_a_command_gives_a_result_whatever_its_exit(box):
    assert box.list_files() == []
    box.write_file("sub/é.txt", "x\n")
    done = box.exec("ls; echo $FROM_FLAG$FROM_KEYWORD$HERE >&2; exit 3", cwd="sub", env={"HERE": 3})
    assert (done.exit_code, done.stdout, done.stderr) == (3, "é.txt\n", "123\n")
    assert box.exec(["echo", "$HOME; a"]).stdout == "$HOME; a\n"
    assert box.exec("wc -c", stdin=bytes(3_000_000)).stdout.strip() == "3000000"
    assert box.exec("no-such-program").exit_code == 127
    with pytest.raises(NotFoundError):
        box.exec("true", cwd="nowhere")
    for bad in ({"timeout": 0}, {"env": {"A=B": ""}}, {"env": {"A": "\0"}}):
        with pytest.raises(UsageError):
            box.exec("true", **bad)


def test_a_server_stays_and_a_timeout_kills_the_whole_tree(box):
    assert box.exec("sleep 7001 & echo up").stdout == "up\n"
    with pytest.raises(SandboxTimeoutError, match="timed out") as raised:
        box.exec("(setsid sleep 7002 &); trap '' TERM; sleep 7002", timeout=0.5)
    assert isinstance(raised.value, TimeoutError) and isinstance(raised.value, FabricError)
    until(lambda: not sleepers(box, 7002))
    assert sleepers(box, 7001)


def test_callbacks_stream_in_the_callers_thread_and_may_use_the_sandbox(box):
    threads = set()

    def release(_):
        threads.add(threading.get_ident())
        box.write_file("released", "")

    box.exec("echo a; until rm released; do sleep .05; done 2>/dev/null", on_stdout=release)
    box.run_code(
        "import os, time\nos.write(2, b'a')\nwhile not os.path.exists('released'): time.sleep(.05)",
        on_stderr=release,
    )
    assert threads == {threading.get_ident()}
    with pytest.raises(ZeroDivisionError):
        box.run_code("print(1, flush=True); time.sleep(600)", on_stdout=lambda text: 1 / 0)
    assert box.run_code("1").text == "1"


def test_ctrl_c_ends_the_work_and_leaves_the_sandbox_usable(box):
    def press():
        box.exec("until rm began; do sleep .05; done")
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        box.run_code("import time; kept = 1; open('began', 'w'); time.sleep(600)")
    assert box.run_code("kept").text == "1"


def test_code_keeps_variables_and_gives_every_format(box):
    assert box.run_code("x = 21; print('a'); x * 2").text == "42"
    shown = []
    done = box.run_code(
        "from IPython.display import HTML, JSON, SVG\n"
        "import matplotlib.pyplot as plt\n"
        "display(HTML('<b>'), JSON({'a': 1}), SVG('<svg/>'))\n"
        "display('old', display_id=True).update('new')\n"
        "plt.bar(['a', 'b'], [1, x]); plt.title('T'); plt.show()\n"
        "{}['k']",
        on_result=shown.append,
    )
    html, as_json, svg, updated, figure = done.results
    assert (html.html, as_json.json, svg.svg, updated.text) == ("<b>", {"a": 1}, "<svg/>", "'new'")
    assert base64.b64decode(figure.png).startswith(b"\x89PNG") and figure.formats() == [
        "text",
        "png",
        "chart",
    ]
    assert (figure.chart.type, figure.chart["title"], figure.chart.elements[1].value) == ("bar", "T", 21)
    assert shown == done.results and done.text is None and html.chart is None
    assert (done.exit_code, str(done.error)) == (1, "KeyError: 'k'") and "{}['k']" in done.error.traceback
    assert "StdinNotImplemented" in box.run_code("input()").error.name


def test_every_argument_of_a_wrong_type_is_refused_by_name(box):
    methods = {name: getattr(box, name) for name in vars(Sandbox) if not name.startswith("_")}
    for method in filter(callable, methods.values()):
        parameters = inspect.signature(method).parameters.values()
        named = [each for each in parameters if each.kind != each.VAR_KEYWORD]
        required = {
            each.name: 80 if each.name == "port" else "local" for each in named if each.default is each.empty
        }
        for each in named:
            for wrong in (object(), [object()], *[None] * (each.name in required)):
                with pytest.raises(UsageError, match=f"^`{each.name}` can't be .*Pass "):
                    method(**required | {each.name: wrong})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda box: box.exec(["sleep", 1]), "`command` can't be of type list that holds int"),
        (lambda box: box.exec("cat", stdin="\ud800"), "`stdin` holds a lone surrogate"),
        (lambda box: box.exec("true", on_stdout=AsyncSandbox.list), "an async function"),
        (lambda box: box.exec("true", env={"A": b"x"}), "can't give 'A' a value of type bytes"),
        (lambda box: box.read_file("a\0"), "`path` holds a NUL"),
        (lambda box: box.handoff("subprocess", trust="no"), "`trust` can't be of type str"),
        (lambda box: Sandbox("local"), r"Use Sandbox\.create"),
        (lambda box: Sandbox.create(provider="local"), "Give the target first"),
    ],
)
def test_a_likely_slip_is_named(box, call, message):
    with pytest.raises(UsageError, match=message):
        call(box)


def test_none_forwards_a_variable_to_a_command(box, monkeypatch):
    monkeypatch.setenv("FROM_HOST", "a b")
    assert box.exec("echo $FROM_HOST", env={"FROM_HOST": None}).stdout == "a b\n"


def test_restore_takes_paths_and_an_empty_list_means_no_file(box):
    box.write_file("rewound", "old")
    snapshot = box.snapshot()
    box.write_file("rewound", "new")
    box.restore(snapshot, files=[])
    assert box.read_file("rewound") == b"new"
    box.restore(snapshot, files=Path("rewound"))
    assert box.read_file("rewound") == b"old"


def test_code_that_is_meant_for_a_notebook_does_no_harm(box, caplog):
    assert "use the Sandbox's methods" in box.run_code("%fabric status").error.value
    assert box.run_code("gone = 1; print('bye'); exit()").stdout == "bye\n" and "exit()" in caplog.text
    assert box.run_code("import time; time.sleep(0.3); gone").error.name == "NameError"


def test_other_languages_run_as_programs(box):
    done = box.run_code("echo a; echo b >&2; exit 4", language="bash")
    assert (done.stdout, done.exit_code, done.error.traceback) == ("a\n", 4, "b\n")
    with pytest.raises(UsageError, match="Did you mean 'rust'"):
        box.run_code("", language="rusty")


def test_threads_take_turns_and_a_timeout_hits_only_its_own_code(box):
    box.run_code("import time; count = 0")
    with ThreadPoolExecutor(5) as pool:
        slow = pool.submit(box.run_code, "time.sleep(600)", timeout=0.3)
        counts = pool.map(lambda _: box.run_code("count += 1; count").text, range(4))
        assert sorted(counts) == ["1", "2", "3", "4"]
        assert "was interrupted" in str(slow.exception())


def test_a_flood_is_cut(box, monkeypatch):
    monkeypatch.setattr(KeptOutput, "LIMIT", 200_000)
    sizes = []
    done = box.exec("head -c 1000000 /dev/zero", on_stdout=lambda text: sizes.append(len(text)))
    assert done.truncated and len(done.stdout) <= 200_000 and sum(sizes) == 1_000_000


def test_host_paths_start_at_the_programs_folder(box, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "a.bin").write_bytes(b"\0\xff")
    assert box.upload("*.bin", "in/") == ["in/a.bin"] and box.read_file("in/a.bin") == b"\0\xff"
    assert box.download("in") == [str(folder / "in" / "a.bin")]
    with pytest.raises(NotFoundError):
        box.read_file("missing")


def test_the_sandbox_outlives_its_kernel(box):
    with pytest.raises(KernelDiedError):
        box.run_code(SEGFAULT)
    box.run_code("import signal, time; y = 1")
    code = "signal.signal(signal.SIGINT, signal.SIG_IGN); print(flush=True); time.sleep(600)"
    with pytest.raises(SandboxTimeoutError, match="variables are lost"):
        box.run_code(code, timeout=1)
    assert box.run_code("y").error.name == "NameError"


def test_both_classes_have_the_same_methods():
    for name, method in inspect.getmembers(AsyncSandbox, inspect.isroutine):
        if not name.startswith("_"):
            assert (
                inspect.signature(getattr(Sandbox, name)).parameters == inspect.signature(method).parameters
            )
