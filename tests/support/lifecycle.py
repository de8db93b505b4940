"""What the tests of faults and lifetimes share."""

import os
import shlex
import tempfile
from pathlib import Path

from fabric_kernel.snapshots import Store
from tests.support.notebook import until
from tests.support.standins.machines import FakeMachine


def autosaves(notebook_path):
    """Newest first. A notebook without a name goes by its folder."""
    return Store().autosaves(str(notebook_path))


def autosaved_cell(notebook_path):
    """The number of the cell whose state came home last."""
    return next((summary.note["cell"] for summary in autosaves(notebook_path)), None)


def gate(path):
    """Code that waits until the test makes this file. Test machines all share this computer's disk."""
    return f"while not __import__('os').path.exists({str(path)!r}): __import__('time').sleep(0.02)\n"


def run_queued(notebook, first, *rest):
    """The outcomes of cells, of which the first begins its work only once the rest wait behind it."""
    with tempfile.TemporaryDirectory() as folder:
        go = Path(folder, "go")
        sent = [notebook.send(code) for code in (gate(go) + first, *rest)]
        # An answer on another socket shows that the kernel has had time to take those in.
        notebook.finish(notebook.request("kernel_info_request", {}, "control"), "control")
        go.touch()
        return [notebook.finish(each) for each in sent]


def in_home(home):
    """A command that runs its arguments with this home, and with a Python that has ipykernel."""
    return shlex.join(["env", "-i", *(f"{name}={value}" for name, value in FakeMachine(home).env.items())])


def run_and_await_autosave(notebook, code, notebook_path=None):
    """Returns the cell's number."""
    cell = notebook.run(code).reply["execution_count"]
    until(lambda: autosaved_cell(notebook_path or notebook.folder) == cell)
    return cell


def assert_host_is_clean(host):
    """For an `Sshd`."""
    until(lambda: not host.processes())
    left = list(host.home.glob(".cache/fabric-kernel/sandboxes/*/**"))
    assert not left, [(folder, os.listdir(folder)) for folder in left]
