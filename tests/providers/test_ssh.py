import pytest

from fabric_kernel.testing import ProviderContract
from tests.support.sshd import Sshd


@pytest.fixture(scope="module")
def host():
    with Sshd() as host:
        yield host


class TestSsh(ProviderContract):
    @pytest.fixture
    def target(self, host):
        return host.target
