import pytest

from fabric_kernel.testing import ProviderContract


class TestSsh(ProviderContract):
    @pytest.fixture
    def target(self, host):
        return host.target
