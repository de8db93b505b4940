import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.testing import ProviderContract


class TestSubprocess(ProviderContract):
    @pytest.fixture
    def target(self):
        return Target("subprocess")
