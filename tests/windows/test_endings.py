import contextlib

import psutil
import pytest

from fabric_kernel import Sandbox
from tests.support.notebook import Notebook, until

START_A_CHILD = (
    "import subprocess, sys; child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])"
)


@pytest.fixture
def new_pythons():
    def is_python(process):
        with contextlib.suppress(OSError, psutil.Error):
            return "python" in "".join(process.cmdline()[:1])

    def pythons():
        return set(filter(is_python, psutil.process_iter()))

    before = pythons()
    return lambda: pythons() - before


def test_a_shutdown_leaves_no_process_and_no_record(folder, new_pythons):
    with Notebook(folder) as notebook:
        notebook.run(START_A_CHILD)
        assert int(notebook.value("child.pid")) in {each.pid for each in new_pythons()}
    until(lambda: not new_pythons())
    assert Sandbox.list() == []


def test_the_watchdog_outlives_a_kill_of_the_kernels_tree(folder, new_pythons):
    with Notebook(folder) as notebook:
        notebook.run(f"{START_A_CHILD}; answer = 42")
        children = notebook.process.children(recursive=True)
        assert children
        for process in [*children, notebook.process]:  # As `taskkill /F /T`.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        until(lambda: not new_pythons())
    assert Sandbox.list() == []
    with Notebook(folder) as notebook:
        notebook.run("%fabric restore before-restart")
        assert notebook.value("answer") == "42"


def test_a_detached_sandbox_is_resumed_and_stopped(new_pythons):
    box = Sandbox.create("subprocess")
    box.run_code("x = 21")
    box.detach()
    with Sandbox.resume(box.id) as again:
        assert again.run_code("x * 2").text == "42"
    until(lambda: not new_pythons())
