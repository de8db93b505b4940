"""These tests run in a Windows Python, without the fixtures of the folder above: `scripts/test --windows`."""

import os
import sys

import pytest

from tests.support.network import refuse_outside_connections
from tests.support.notebook import Notebook

if sys.platform == "win32":
    refuse_outside_connections()
    os.environ["PIP_NO_INDEX"] = "1"
else:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="module", autouse=True)
def fabric_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FABRIC_HOME", str(home := tmp_path_factory.mktemp("home")))
        yield home


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "My Project").mkdir()
    return path


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """A module's tests share it, since Wine starts processes slowly."""
    with Notebook(tmp_path_factory.mktemp("My Project")) as notebook:
        yield notebook


@pytest.fixture(scope="module")
def linux():
    """The words for an SSH server that runs Linux."""
    return os.environ["LINUX_TARGET"]
