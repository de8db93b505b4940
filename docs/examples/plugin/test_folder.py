import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.testing import ProviderContract


class TestFolder(ProviderContract):
    @pytest.fixture
    def target(self, monkeypatch, tmp_path_factory):
        monkeypatch.setenv("FOLDER_ROOT", str(tmp_path_factory.mktemp("machines")))
        return Target("folder")
