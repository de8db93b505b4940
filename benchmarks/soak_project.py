"""The soak test's project folder: what it must hold, and the things that happen to it."""

import contextlib
import hashlib
import json
import random
import shutil
import sqlite3
import subprocess

SECRET = "API_TOKEN=only-for-this-computer\n"
KEPT_RESULTS = 20

SETUP = """\
import hashlib, json, pathlib, random, sqlite3
log = open("train.log", "a", buffering=1)
db = sqlite3.connect("runs.db")
db.executescript("pragma journal_mode = wal; create table runs(number)");
def print_state():
    paths = (path for path in pathlib.Path("work").rglob("*") if path.is_file())
    files = {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    print(json.dumps([files, db.execute("select count(*), sum(number) from runs").fetchone()]))
"""
ADVANCE = """\
print("run {number}", file=log)
db.execute("insert into runs values ({number})"); db.commit()
pathlib.Path("work/results/{number}.bin").write_bytes(random.Random({number}).randbytes(2000))
pathlib.Path("work/results/{old}.bin").unlink(missing_ok=True)
pathlib.Path("work/model.ckpt").write_bytes(random.Random(-{number}).randbytes(300_000));
"""


def _digest(data):
    return hashlib.sha256(data).hexdigest()


class Project:
    """A git repository with data, source, a secret, an open log and an open database."""

    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        self.on_server = None
        """The project's folder there, once a handoff has made it."""
        self.runs, self.remarks, self.merged_lines = 0, [], set()
        self.files = {}
        """What `work/` must hold, wherever cells run."""
        (folder / "work/results").mkdir(parents=True)
        for number in range(200):
            self._save(f"work/data/part-{number}.csv", b"row,%d\n" % number * 200)
        self._save("work/model.py", b"RATE = 0\n")
        (folder / ".env").write_text(SECRET)
        for words in (["init"], ["add", "work"], ["commit", "--message", "Start"]):
            settings = ["-c", "user.name=Soak", "-c", "user.email=soak@example.invalid"]
            subprocess.run(["git", *settings, *words], cwd=folder, check=True, capture_output=True)

    def advance(self, notebook):
        self.runs += 1
        number, old = self.runs, self.runs - KEPT_RESULTS
        notebook.run(ADVANCE.format(number=number, old=old))
        self.files[f"work/results/{number}.bin"] = random.Random(number).randbytes(2000)
        self.files.pop(f"work/results/{old}.bin", None)
        self.files["work/model.ckpt"] = random.Random(-number).randbytes(300_000)

    def check_sandbox(self, notebook):
        outcome = notebook.run("print_state()")
        digests, rows = json.loads(outcome.stdout)
        assert not (wrong := self._wrong(digests)), f"wrong in the sandbox: {wrong[:10]} {outcome.stderr}"
        assert tuple(rows) == self._rows(), rows

    def check_home(self):
        paths = (path for path in (self.folder / "work").rglob("*") if path.is_file())
        digests = {str(path.relative_to(self.folder)): _digest(path.read_bytes()) for path in paths}
        assert not (wrong := self._wrong(digests)), f"wrong at home: {wrong[:10]}"
        # A file keeps only so many conflict copies, so these are read and cleared away, as a person would.
        for copy in self.folder.glob("train.*conflict*.log"):
            self.merged_lines.update(copy.read_text().splitlines())
            copy.unlink()
        logged = {*self.merged_lines, *(self.folder / "train.log").read_text().splitlines()}
        lost = {*self.remarks, *(f"run {number + 1}" for number in range(self.runs))} - logged
        assert not lost, f"lost from the log: {lost}"
        with contextlib.closing(sqlite3.connect(self.folder / "runs.db")) as db:
            assert db.execute("select count(*), sum(number) from runs").fetchone() == self._rows()
        assert not (self.on_server and (self.on_server / ".env").exists()), "the secret has left"

    def suffer(self, notebook, is_on_server):
        """Picks one thing that can happen where cells run now, does it, and returns its name."""
        events = [self.edit, self.rename, self.add_or_delete, self.remark_in_open_log]
        if is_on_server:
            events += [self.purge_data, self.unmount, self.conflict]
        elif self.on_server:
            events += [self.purge_server, self.remove_server_folder]
        event = self.random.choice(events)
        event(notebook)
        return event.__name__

    def edit(self, notebook):
        self._save("work/model.py", b"RATE = %d\n" % self.runs)

    def rename(self, notebook):
        (old,) = (self.folder / "work").glob("data*")
        new = old.rename(old.with_name(f"data-{self.runs}"))
        self.files = {
            path.replace(f"/{old.name}/", f"/{new.name}/"): data for path, data in self.files.items()
        }

    def add_or_delete(self, notebook):
        if self.files.pop("work/notes.md", None):
            (self.folder / "work/notes.md").unlink()
        else:
            self._save("work/notes.md", b"After run %d\n" % self.runs)

    def remark_in_open_log(self, notebook):
        self.remarks.append(f"remark {self.runs}")
        with (self.folder / "train.log").open("a") as log:
            print(self.remarks[-1], file=log)

    def purge_data(self, notebook):
        for path in list(self.on_server.glob("work/data*/*")):
            path.unlink()
        notebook.fabric("sync")

    def purge_server(self, notebook):
        for path in list(self.on_server.rglob("*")):
            if path.is_file():
                path.unlink()

    def remove_server_folder(self, notebook):
        shutil.rmtree(self.on_server)
        self.on_server = None

    def unmount(self, notebook):
        drive = self.folder.rename(self.folder.with_name("drive"))
        self.folder.mkdir()
        notebook.attempt("%fabric sync")
        self.folder.rmdir()
        drive.rename(self.folder)

    def conflict(self, notebook):
        """Both sides write one file while a cell runs. Each text must then be at home."""
        ours, theirs = f"person {self.runs}", f"cell {self.runs}"
        request = notebook.send(f"_ = input(); _ = pathlib.Path('report.txt').write_text({theirs!r})")
        notebook.client.get_stdin_msg()
        (self.folder / "report.txt").write_text(ours)
        notebook.client.input("")
        assert not notebook.finish(request).error
        notebook.fabric("sync")
        assert {ours, theirs} <= {path.read_text() for path in self.folder.glob("report*")}

    def _save(self, path, data):
        (self.folder / path).parent.mkdir(exist_ok=True)
        (self.folder / path).write_bytes(data)
        self.files[path] = data

    def _wrong(self, digests):
        wanted = {path: _digest(data) for path, data in self.files.items()}
        return [path for path in digests.keys() | wanted if digests.get(path) != wanted.get(path)]

    def _rows(self):
        return self.runs, self.runs * (self.runs + 1) // 2
