import pytest

from tests.support.environments import Environments


@pytest.fixture
async def sandboxes(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv-cache"))
    environments = Environments(tmp_path, monkeypatch)
    yield environments
    await environments.close()
