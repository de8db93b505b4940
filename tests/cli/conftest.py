import json
import subprocess
import sys
from pathlib import Path

import pytest

from fabric_kernel.testing.faults import leftovers
from tests.support.notebook import WAIT, until


class Fabric:
    """The installed command, in a project's folder."""

    program = str(Path(sys.executable).with_name("fabric"))

    def __init__(self, folder):
        self.folder = folder

    def start(self, *words, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([self.program, *words], **{"cwd": self.folder, **pipes, **options})

    def __call__(self, *words, code=0, stdin="", **options):
        """Returns stdout, or stderr where a failure is expected."""
        with self.start(*words, text=isinstance(stdin, str), **options) as process:
            self.stdout, self.stderr = process.communicate(stdin, timeout=WAIT)
        assert process.returncode == code, self.stderr
        return self.stderr if code else self.stdout

    def json(self, *words, **options):
        self(words[0], "--json", *words[1:], **options)
        return json.loads(self.stdout)


@pytest.fixture
def fabric(folder, fabric_home, tmp_path_factory, monkeypatch):
    # Compiling the source would take most of each run's time.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
    fabric = Fabric(folder)
    yield fabric
    if leftovers():
        fabric("stop", "--all")
    until(lambda: not leftovers())
