import subprocess
import sys
from pathlib import Path

import pytest

from fabric_kernel.config.settings import Settings
from fabric_kernel.config.target import Mount, Target
from fabric_kernel.errors import ProviderError
from fabric_kernel.packages import Layers
from fabric_kernel.providers.containers import base
from fabric_kernel.providers.contract import Request
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import mounts
from fabric_kernel.testing.machines import open_provider
from fabric_kernel.workspace import Workspace

DOCKER = Target("docker")


async def test_only_folders_of_the_user_are_mounted(folder, fabric_home, monkeypatch, on_macos):
    on_macos(mounts)
    monkeypatch.setenv("HOME", str(folder))  # So the package lies outside it, as with Homebrew.
    workspace = Workspace(folder, folder, Settings(), Reporter())
    planned, destination = await mounts.plan_local(
        DOCKER, workspace, Layers(DOCKER, folder), fabric_home / "private"
    )
    sources = {each.destination: Path(each.source) for each in planned}
    assert all(path.is_dir() and (path == folder or fabric_home in path.parents) for path in sources.values())
    (folder / "fabric_kernel").symlink_to(sources[destination.package])
    program = "import fabric_kernel.agent.server as agent; print(agent.__file__)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True).startswith(
        str(folder)
    )


@pytest.fixture
def start(folder, monkeypatch, on_macos):
    """Starts a container with a guard on one file, on an engine that gives these answers."""
    on_macos(base)
    (guarded := folder / "my .fabric").touch()
    wanted = (Mount(str(folder), "/workspace"), Mount(str(guarded), "/workspace/my .fabric", True))

    async def start(mountinfo="", refusal=""):
        async def call(*arguments, **_):
            if arguments[0] == "run" and refusal:
                raise provider.failure(refusal)
            return mountinfo if arguments[-1] == "/proc/self/mountinfo" else "{}"

        provider = open_provider(DOCKER, folder)
        monkeypatch.setattr(provider, "call", call)
        return await provider.create(Request("fabric-1", mounts=wanted))

    return start


async def test_a_guard_that_the_engine_left_out_stops_the_start(start):
    outer = "90 80 0:40 /project /workspace rw - virtiofs host rw\n"
    inner = "91 90 0:40 /project/my\\040.fabric /workspace/my\\040.fabric ro - virtiofs host rw\n"
    assert (await start(outer + inner)).id == "fabric-1"
    with pytest.raises(ProviderError, match=r"did not mount /workspace/my \.fabric"):
        await start(outer)


async def test_a_refused_file_mount_names_the_file_and_the_fix(start):
    with pytest.raises(ProviderError, match=r"one file: /workspace/my \.fabric.*gRPC FUSE"):
        await start(refusal='mountpoint "/run/host_virtiofs/project" is outside of rootfs "/var/lib/docker"')
