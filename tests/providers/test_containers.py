import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.testing import ProviderContract
from tests.support.engines import KERNEL_IMAGE, use_engine


@pytest.mark.parametrize("engine", ["docker", "podman"])
class TestContract(ProviderContract):
    @pytest.fixture
    def target(self, engine, monkeypatch):
        use_engine(engine, monkeypatch)
        return Target(engine, image=KERNEL_IMAGE)
