import os
import signal

import pytest

from tests.support.far_account import visible_folder
from tests.support.network import refuse_outside_connections
from tests.support.sshd import Sshd

refuse_outside_connections()
# Installers are other programs, which that hook does not hold.
os.environ["PIP_NO_INDEX"] = "1"
# A shell's background job starts with SIGINT ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These take longest, so they start first and no worker is left alone with one at the end.
_SLOWEST = (
    "test_containers",
    "test_kubernetes",
    "migration/",
    "browser/",
    "test_cases",
    "supervisor/",
    "providers/",
)


def pytest_collection_modifyitems(items):
    def rank(item):
        return next((index for index, part in enumerate(_SLOWEST) if part in item.nodeid), len(_SLOWEST))

    items.sort(key=rank)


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
