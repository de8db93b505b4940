import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.testing import ProviderContract
from tests.support.needs import need_program


class TestBubblewrap(ProviderContract):
    @pytest.fixture
    def target(self):
        need_program("bwrap")
        return Target("bubblewrap")
