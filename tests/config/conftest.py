import pytest

from fabric_kernel.config.project import Project


@pytest.fixture
def root(tmp_path):
    folder = tmp_path.resolve() / "my projéct"
    folder.mkdir()
    return folder


@pytest.fixture
def load(root):
    """Writes the workspace's `.fabric` and finds the project."""

    def load(content, **keywords):
        (root / ".fabric").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Project.find(root, **keywords)

    return load
