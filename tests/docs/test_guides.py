"""Each guide's cells, run as they are written. `lab` and `login` are aliases of the tests' own servers."""

import re

import pytest

from tests.docs.pages import DOCS, blocks
from tests.support.needs import need_program
from tests.support.notebook import Notebook, until
from tests.support.slurm import Slurm
from tests.support.standins.e2b import E2BStandIn


@pytest.fixture(scope="module")
def slurm():
    with Slurm() as slurm:
        yield slurm


@pytest.fixture(scope="module")
def host(slurm):
    with slurm.login_node() as host:
        yield host


@pytest.fixture
def aliases(host, tmp_path, monkeypatch):
    (tmp_path / "me" / ".ssh").mkdir(parents=True)
    (tmp_path / "me" / ".ssh" / "config").write_text(
        f"Host lab login\nHostName 127.0.0.1\nPort {host.port}\nUser {host.user}\n"
        + (host.folder / "ssh_config").read_text()
    )
    monkeypatch.setenv("HOME", str(tmp_path / "me"))


@pytest.fixture(autouse=True)
def local_engine():
    need_program("bwrap")


def cells_of(guide):
    return blocks(DOCS / "guides" / f"{guide}.md", "python")


def follow(notebook, cells):
    """Returns where cells ran after each. A comment after a last expression is its value."""
    targets = []
    for cell in cells:
        outcome = notebook.run(cell)
        if outcome.value:
            shown = re.search(r"  # (.*)\n\Z", cell)
            assert outcome.value == (shown and shown[1]), cell
        else:
            assert not re.search(r"  # .*[^.]\n\Z", cell), cell
        targets.append(notebook.fabric("status")["target"])
    return targets


def test_a_gpu_server(aliases, folder):
    with Notebook(folder) as notebook:
        targets = follow(notebook, cells_of("gpu-server"))
    assert targets == ["bubblewrap", "ssh://lab", "ssh://lab", "bubblewrap"]
    assert (folder / "results" / "weights.npy").exists()


def test_slurm(aliases, slurm, folder):
    with Notebook(folder) as notebook:
        assert follow(notebook, cells_of("slurm")) == ["slurm://login", "slurm://login", "bubblewrap"]
        until(lambda: not slurm.jobs())


def test_a_cloud(folder, monkeypatch):
    with E2BStandIn().running(monkeypatch) as service, Notebook(folder) as notebook:
        assert follow(notebook, cells_of("cloud")) == ["bubblewrap", "e2b", "bubblewrap"]
        until(lambda: not service.live)


def test_overnight(aliases, folder):
    *evening, morning = cells_of("overnight")
    for cells in (evening, [morning]):
        with Notebook(folder) as notebook:
            follow(notebook, cells)


def test_untrusted_code(folder):
    (folder / ".env").write_text("HF_TOKEN=the-real-value\n")
    with Notebook(folder) as notebook:
        follow(notebook, cells_of("untrusted-code"))
        assert "the-real-value" not in notebook.value("token, open('.env').read()")
