"""Against a stand-in for the `firecracker` program. No VM boots."""

import asyncio
import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.errors import ProviderError, UsageError
from fabric_kernel.providers.firecracker import guest
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.testing.faults import leftovers
from fabric_kernel.testing.machines import MachineContract, open_provider
from tests.support.notebook import until
from tests.support.short_contract import run_cells_across_a_cut
from tests.support.standins import firecracker_cli
from tests.support.standins.machines import processes_marked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class TestFirecracker(MachineContract):
    @pytest.fixture
    def target(self, tmp_path, monkeypatch):
        (program := tmp_path / "firecracker").write_text(f"#!{sys.executable} -I\n")
        with program.open("a") as file, open(firecracker_cli.__file__) as source:
            shutil.copyfileobj(source, file)
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setenv("GUEST_PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
        monkeypatch.setenv("GUEST_SOURCE", guest.__file__)
        (tmp_path / "vmlinux").write_bytes(b"\x7fELF")
        (tmp_path / "root.ext4").write_bytes(b"a filesystem")
        return Target("firecracker", kernel=str(tmp_path / "vmlinux"), rootfs=str(tmp_path / "root.ext4"))

    async def test_cells_run_across_a_cut_and_the_vm_ends(self, target, provider, folder):
        await run_cells_across_a_cut(target, folder)
        assert not await provider.list()

    async def test_the_vm_gets_a_copy_of_the_image_and_no_network(self, target, machine):
        folder = Path(os.environ["FABRIC_HOME"], "firecracker", machine.id)
        calls = json.loads((folder / "calls.json").read_text())
        assert not (folder / calls["/drives/rootfs"]["path_on_host"]).samefile(target.rootfs)
        assert calls["/machine-config"] == {"vcpu_count": 2, "mem_size_mib": 2048}
        assert not [path for path in calls if "network" in path]

    @pytest.mark.parametrize(
        ("option", "content", "cause"),
        [
            ("kernel", b"MZ", "refused /actions: .*Elf magic"),
            ("rootfs", b"no filesystem", "Unable to mount root"),
        ],
    )
    async def test_a_failed_boot_is_named_and_leaves_nothing(
        self, target, provider, folder, option, content, cause
    ):
        Path(getattr(target, option)).write_bytes(content)
        with pytest.raises(ProviderError, match=cause):
            await startup.create(HostSession(folder, Reporter()), target)
        assert not await provider.list() and not leftovers()
        await asyncio.to_thread(until, lambda: not processes_marked("FABRIC_HOME", os.environ["FABRIC_HOME"]))

    async def test_what_is_missing_is_named(self, target, tmp_path, monkeypatch):
        with pytest.raises(UsageError, match="needs --rootfs"):
            open_provider(dataclasses.replace(target, rootfs=None), tmp_path).check_options()
        monkeypatch.setattr("fabric_kernel.providers.firecracker.provider.KVM", str(tmp_path / "kvm"))
        assert "hardware virtualization" in await open_provider(target, tmp_path).engine_problem()
        monkeypatch.setenv("PATH", "")
        assert "not on PATH" in open_provider(target, tmp_path).why_unusable()
