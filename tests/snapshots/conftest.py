import pytest

from fabric_kernel.snapshots import Store


@pytest.fixture
def store():
    return Store()
