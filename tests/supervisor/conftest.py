import pytest

from fabric_kernel.sandbox.lifetime.record import all_records
from fabric_kernel.testing.kernels import OFF_THE_INDEX
from tests.support.proxy import Proxy
from tests.support.standins.e2b import E2BStandIn


@pytest.fixture(autouse=True)
def off_the_index(monkeypatch):
    for name, value in OFF_THE_INDEX.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def keep_nothing(fabric_home):
    """After a failure, the watchdogs end what the test had detached."""
    yield
    for record in all_records():
        record.update(kept=False)


@pytest.fixture
def proxy(host):
    with Proxy(host.port) as proxy:
        yield proxy


@pytest.fixture
def e2b(monkeypatch):
    with E2BStandIn().running(monkeypatch) as service:
        yield service
