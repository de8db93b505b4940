import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.testing import ProviderContract
from tests.support.needs import need_program
from tests.support.notebook import Notebook


class TestBubblewrap(ProviderContract):
    @pytest.fixture
    def target(self):
        need_program("bwrap")
        return Target("bubblewrap")


def test_caches_outlast_a_sandbox_but_its_home_does_not(folder):
    need_program("bwrap")
    paths = "[os.path.expandvars(path) for path in ('$XDG_CACHE_HOME/fonts', '$HOME/notes')]"
    with Notebook(folder, "bubblewrap") as notebook:
        notebook.run(f"import os\nfor path in {paths}: os.makedirs(path)")
        notebook.fabric("use bubblewrap --new")
        assert notebook.value(f"import os; list(map(os.path.exists, {paths}))") == "[True, False]"
