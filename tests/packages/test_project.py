"""A notebook's project on a server that has none of it: git, settings, packages, and what must be remade."""

import os
import subprocess
import sys

from fabric_kernel.packages.host_python import uv_program
from fabric_kernel.packages.requirements import read_requirements
from tests.support.notebook import Notebook
from tests.support.wheelhouse import Wheelhouse

TOKEN = "d1c9f0b27a6e4853"
GIT = "!git rev-parse HEAD; git describe; git branch --show-current; git status --porcelain | cat"
HANDLE = """import ctypes
class Matrix:
    def __init__(self, rows):
        self.handle, self.total = ctypes.c_void_p(1), sum(rows)
        open('made.txt', 'a').write('.')"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(folder, *commands):
    for command in commands:
        identity = ["-c", "user.name=Tester", "-c", "user.email=tester@example.invalid"]
        subprocess.run(["git", *identity, *command.split()], cwd=folder, check=True, capture_output=True)


def test_habits_hold_after_use(folder, tmp_path, host):
    write(folder, {"train.py": "rate = 1\n", ".env": f"TOKEN={TOKEN}\n"})
    remote = f"remote add origin https://tester:{TOKEN}@example.invalid/project.git"
    git(folder, "init -b trunk", "add -f .", "commit -m first", "tag -am release v1.4", remote)
    write(folder, {"train.py": "rate = 2\n"})
    write(tmp_path, {"ipython/profile_default/startup/units.py": "KM = 1000", "outside.csv": "pears\n"})
    write(host.home, {".profile": "export FROM_LOGIN=yes\n"})
    index = (folder / ".git/index").read_bytes()
    with Wheelhouse(tmp_path / "wheels") as house:
        house.use_in(host.home)
        env = house.env | {"IPYTHONDIR": str(tmp_path / "ipython"), "GIT_OPTIONAL_LOCKS": "0"}
        with Notebook(folder, "subprocess", env=env) as notebook:
            at_home = notebook.run(GIT).stdout.split()
            assert at_home[1:] == ["v1.4", "trunk", "M", "train.py"]
            notebook.fabric(f"use {host.words}")
            assert notebook.run(GIT).stdout.split() == at_home
            assert (folder / ".git/index").read_bytes() == index
            everything = "!git cat-file --batch-all-objects --batch | tr -cd '[:print:]'; cat .git/config"
            assert TOKEN not in notebook.run(everything).stdout
            git(folder, "commit -am second", "tag -am release v1.5")
            assert notebook.run(GIT).stdout.split()[1:] == ["v1.5", "trunk"]

            assert notebook.value("KM, __import__('os').environ['FROM_LOGIN']") == "(1000, 'yes')"
            assert "Installed sortedcontainers" in notebook.run("import sortedcontainers").stderr
            assert "%fabric upload" in notebook.run(f"!head {tmp_path}/outside.csv").stderr


def test_requirements_and_rebuild_at_a_handoff(folder, tmp_path, host):
    project = (
        "[build-system]\nrequires = ['no-such-backend']\nbuild-backend = 'none'\n"
        "[project]\nname = 'survey'\nversion = '1'\ndependencies = ['tiny<2']\n"
    )
    write(folder, {"pyproject.toml": project, "src/survey.py": "answer = 1\n", "absent.txt": "absent-thing"})
    with Wheelhouse(tmp_path / "wheels") as house, Notebook(folder, "subprocess", env=house.env) as notebook:
        house.use_in(host.home)
        for version in ("1.0", "2.0"):
            house.add("tiny", version)
        notebook.run("!uv pip install -q tiny==2.0")
        notebook.run(f"{HANDLE}\nrows, other = [1, 2], [3]\ntrain = Matrix(rows)\nstale = Matrix(other)")
        notebook.run("other.append(4)")

        assert "Can't read" in notebook.error(f"%fabric handoff {host.words} --requirements missing.txt")
        assert "absent-thing" in notebook.error(f"%fabric handoff {host.words} --requirements absent.txt")
        assert notebook.fabric("status")["provider"] == "subprocess"

        moved = notebook.fabric(f"handoff {host.words} --requirements pyproject.toml --rebuild")
        assert (moved["rebuilt"], moved["not_rebuilt"]) == (["train"], ["stale"])
        assert any("tiny 2.0" in notice and "<2" in notice for notice in moved["notices"])
        write(folder, {"src/survey.py": "answer = 42\n"})
        seen = notebook.value("import survey, tiny\ntrain.total, survey.answer, tiny.__version__")
        assert seen == "(3, 42, '1.0')"

        moved = notebook.fabric("handoff --new")
        assert "train" not in moved["carried"]
        assert "train = Matrix(rows)" in notebook.run("%fabric rebuild train stale --dry-run").shown
        assert notebook.value("'train' in globals(), open('made.txt').read()") == "(False, '...')"
        assert notebook.fabric("rebuild train")["rebuilt"] == ["train"]
        assert "No variable called 'typo'" in notebook.error("%fabric rebuild typo")


def test_a_lock_file_and_a_list_of_requirements_give_their_pins(folder, tmp_path):
    project = (
        "[project]\nname = 'survey'\nversion = '1'\ndependencies = ['tiny<2']\n[tool.uv]\npackage = true\n"
    )
    write(folder, {"pyproject.toml": project, "base.txt": "tiny==1.0 \\\n  --hash=sha256:00  # pinned\n"})
    (folder / "requirements.txt").write_bytes("\ufeff-r base.txt\r\nother>=3\r\n".encode())
    with Wheelhouse(tmp_path / "wheels") as house:
        for version in ("1.0", "2.0"):
            house.add("tiny", version)
        lock = [uv_program(), "lock", "--quiet", "--python", sys.executable]
        subprocess.run(lock, cwd=folder, env=os.environ | house.env, check=True)
    locked, listed = (read_requirements(folder / name, folder) for name in ("uv.lock", "requirements.txt"))
    assert (locked.named, listed.named) == (["tiny==1.0"], ["tiny==1.0", "other>=3"])
    assert locked.project["name"] == listed.project["name"] == "survey"
