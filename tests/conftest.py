import os

import pytest

from tests.support.network import refuse_outside_connections

refuse_outside_connections()
# Installers are other programs, which that hook does not hold.
os.environ["PIP_NO_INDEX"] = "1"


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
def module_home(tmp_path_factory):
    """A `FABRIC_HOME` for a kernel that a module's tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FABRIC_HOME", str(home := tmp_path_factory.mktemp("home")))
        patch.delenv("FABRIC_PROVIDER", raising=False)
        yield home
