"""What fake executables share. Each call is a new process, so all their state is in one folder."""

import argparse
import json
import os
import sys
from pathlib import Path

FOLDER = "STANDIN_FOLDER"


class Parser(argparse.ArgumentParser):
    """Refuses every flag that the real program's reference does not list."""

    def __init__(self, **options):
        super().__init__(**options, allow_abbrev=False)

    def flags(self, *, switches=(), values=(), lists=()):
        for names, action in ((switches, "store_true"), (values, "store")):
            for name in names:
                self.add_argument(*name.split(), action=action)
        for name in lists:
            self.add_argument(*name.split(), action="append", default=[])
        return self


class Program:
    """The test's side and the program's side of a fake."""

    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ[FOLDER])

    @classmethod
    def install(cls, name, folder, monkeypatch):
        """Put the module `standins/<name>_cli.py` on PATH as `name`."""
        from tests.support.engines import point_at, put_on_path

        root = Path(__file__).parents[3]
        start = (
            f"import sys; sys.path.append({str(root)!r}); from {__package__}.{name}_cli import main; main()"
        )
        script = f'{FOLDER}={folder} exec {sys.executable} -I -c "{start}" "$@"'
        point_at(monkeypatch, put_on_path(folder, name, script))
        return cls(folder)

    def get(self, key, default=None):
        try:
            return json.loads((self.folder / f"{key}.json").read_text())
        except FileNotFoundError:
            return default

    def set(self, key, value):
        draft = self.folder / f"draft.{os.getpid()}"
        draft.write_text(json.dumps(value))
        draft.replace(self.folder / f"{key}.json")

    def records(self):
        """The machines, by name."""
        found = {path.stem[3:]: self.get(path.stem) for path in sorted(self.folder.glob("vm-*.json"))}
        return {name: record for name, record in found.items() if record}

    def record(self, name, missing):
        return self.get(f"vm-{name}") or sys.exit(missing)

    def update(self, name, /, **changes):
        self.set(f"vm-{name}", self.get(f"vm-{name}", {}) | changes)

    def machine(self, name):
        from tests.support.standins.machines import FakeMachine

        return FakeMachine(self.folder / "machines" / name)

    def execute(self, name, argv):
        machine = self.machine(name)
        os.chdir(machine.home)
        os.execvpe(argv[0], argv, machine.env)

    def delete(self, name):
        (self.folder / f"vm-{name}.json").unlink(missing_ok=True)
        self.machine(name).destroy()

    def delete_all(self):
        for name in self.records():
            self.delete(name)
