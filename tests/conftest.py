import os
import signal
from pathlib import Path

import pytest

from tests import tiers
from tests.support.far_account import visible_folder
from tests.support.network import refuse_outside_connections
from tests.support.sshd import Sshd

refuse_outside_connections()
# Installers are other programs, which that hook does not hold.
os.environ["PIP_NO_INDEX"] = "1"
# A shell's background job starts with SIGINT ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--tier", choices=("quick", "ci", "all"), default="all", help="see tests/tiers.py")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("tier") == "quick" and not tiers.holds_quick_tests(
        collection_path.relative_to(Path(__file__).parent)
    ):
        return True
    return None


def pytest_collection_modifyitems(items, config):
    tier = config.getoption("tier")
    config.hook.pytest_deselected(items=[item for item in items if not tiers.belongs(item, tier)])
    items[:] = sorted((item for item in items if tiers.belongs(item, tier)), key=tiers.rank)


@pytest.fixture(autouse=True)
def fabric_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FABRIC_HOME", str(home))
    monkeypatch.delenv("FABRIC_PROVIDER", raising=False)
    return home


@pytest.fixture
def folder(tmp_path):
    """A notebook's folder."""
    path = tmp_path / "project"
    path.mkdir()
    return path


@pytest.fixture(scope="module")
def host():
    with Sshd() as host:
        yield host


@pytest.fixture
def visible_path():
    with visible_folder() as folder:
        yield folder


@pytest.fixture
def far_path(host):
    """As `tmp_path`, which the SSH server can't see, but on that server."""
    return host.new_folder()


@pytest.fixture(scope="module")
def module_home(tmp_path_factory):
    """A `FABRIC_HOME` for a kernel that a module's tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FABRIC_HOME", str(home := tmp_path_factory.mktemp("home")))
        patch.delenv("FABRIC_PROVIDER", raising=False)
        yield home
