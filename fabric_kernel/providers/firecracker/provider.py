"""Boots a copy of the user's root image, with Fabric's own first process on a second drive."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from fabric_kernel.config.home import home_folder
from fabric_kernel.errors import ProviderError, SandboxGoneError, TransientError, UnavailableError, UsageError
from fabric_kernel.providers.contract import Listing, Machine, Process, Provider, Request
from fabric_kernel.providers.firecracker import guest
from fabric_kernel.providers.firecracker.vm import VSOCK, Vm
from fabric_kernel.providers.processes import LocalProcess, run_to_end
from fabric_kernel.providers.transports import spawn_in_terminal
from fabric_kernel.providers.transports.lines import check_for_python, python_command

KVM = "/dev/kvm"
_BOOT_SECONDS = 60.0
_SECTOR = 512
_DEFAULT_CPUS, _DEFAULT_MEMORY = 2, 2 << 30
# The kernel hands a word that it does not know to init, so `sh` runs the second drive as a script.
_BOOT_ARGUMENTS = "console=ttyS0 quiet reboot=k panic=1 init=/bin/sh /dev/vdb"
_MOUNTS = """\
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root LANG=C.UTF-8
mkdir -p /proc /sys /dev/pts /dev/shm /tmp "$HOME"
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devpts devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd; ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
grep -qs localhost /etc/hosts || echo 127.0.0.1 localhost >>/etc/hosts
cd
"""


class FirecrackerProvider(Provider):
    name = "firecracker"
    summary = "a Firecracker microVM on this computer, from your kernel and root image"
    options = frozenset({"kernel", "rootfs", "cpus", "memory", "network"})

    def why_unusable(self) -> str | None:
        if sys.platform != "linux":
            return "Firecracker runs only on Linux. Use `local`, or ssh:// to a Linux machine."
        if not shutil.which("firecracker"):
            return "firecracker is not on PATH. Install it from the firecracker-microvm project's releases."
        return None

    async def engine_problem(self) -> str | None:
        return self.why_unusable() or _kvm_problem()

    def check_options(self) -> None:
        super().check_options()
        for flag, path in (("--kernel", self.target.kernel), ("--rootfs", self.target.rootfs)):
            if not (path and os.path.isfile(path)):
                problem = f"There is no file {path}" if path else f"firecracker needs {flag}"
                raise UsageError(
                    f"{problem}. Give --kernel a vmlinux, and --rootfs an ext4 image with Python."
                )
        if self.target.network and not self.target.proxy:
            raise UsageError("A Firecracker VM gets no network device. Add --proxy for HTTP and HTTPS.")
        if (self.target.cpus or 1) % 1:
            raise UsageError("firecracker takes whole CPUs. Round --cpus up.")

    def _vm(self, sandbox_id: str) -> Vm:
        return Vm(home_folder("firecracker") / sandbox_id)

    async def create(self, request: Request) -> Machine:
        vm = self._vm(request.id)
        await self._make_drives(vm.folder)
        child = vm.launch("firecracker")
        assert child.stdout
        with child.stdout:
            await self._boot(vm, child)
        return Machine(request.id)

    async def _make_drives(self, folder: Path) -> None:
        folder.mkdir(mode=0o700)
        self.host.reporter.progress("Copying the root image")
        copy = [
            "cp",
            "--reflink=auto",
            "--no-preserve=mode",
            "--",
            str(self.target.rootfs),
            str(folder / "rootfs"),
        ]
        if (copied := await run_to_end(await LocalProcess.start(copy))).code:
            raise ProviderError(
                f"Can't copy the root image: {copied.stderr.decode(errors='replace').strip()}."
            )
        source = f"{Path(guest.__file__).read_text(encoding='utf-8')}\nmain()"
        script = f"{_MOUNTS}exec {shlex.join(python_command(f'exec({source!a})', self.target))}\n".encode()
        (folder / "init").write_bytes(script + b"\n" * (-len(script) % _SECTOR))

    async def _boot(self, vm: Vm, child: subprocess.Popen[bytes]) -> None:
        target, console = self.target, b""

        async def once_it_listens(call: Callable[[], Awaitable[object]]) -> None:
            nonlocal console
            assert child.stdout
            deadline = asyncio.get_running_loop().time() + _BOOT_SECONDS
            while True:
                with contextlib.suppress(OSError):
                    async with asyncio.timeout_at(deadline):
                        await call()
                    return
                ended = child.poll() is not None
                console = console[-(1 << 16) :] + (child.stdout.read1(1 << 16) or b"")  # type: ignore[attr-defined]
                if ended or asyncio.get_running_loop().time() > deadline:
                    check_for_python(console, target)
                    raise _failed_boot(console)
                await asyncio.sleep(0.05)

        async def greet() -> None:
            await (await vm.shell()).close()

        self.host.reporter.progress("Booting the VM")
        memory = -(-(target.memory or _DEFAULT_MEMORY) >> 20)
        calls: dict[str, dict[str, object]] = {
            "/machine-config": {"vcpu_count": int(target.cpus or _DEFAULT_CPUS), "mem_size_mib": memory},
            "/boot-source": {"kernel_image_path": target.kernel, "boot_args": _BOOT_ARGUMENTS},
            "/drives/rootfs": _drive("rootfs", is_root=True),
            "/drives/init": _drive("init", is_root=False),
            "/vsock": {"guest_cid": 3, "uds_path": VSOCK},
            "/actions": {"action_type": "InstanceStart"},
        }
        try:
            for path, body in calls.items():
                await once_it_listens(functools.partial(vm.put, path, body))
        except ProviderError as error:
            if "kvm" in str(error).lower() and (problem := _kvm_problem()):
                raise UnavailableError(problem) from None
            raise
        await once_it_listens(greet)

    async def attach(self, machine: Machine) -> None:
        if not self._vm(machine.id).process():
            raise SandboxGoneError(f"The VM {machine.id} has stopped.")

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        await self.attach(machine)
        try:
            return await spawn_in_terminal(await self._vm(machine.id).shell(), argv, self.target)
        except OSError as error:
            raise TransientError(f"The VM {machine.id} does not answer.") from error

    async def destroy(self, machine: Machine) -> None:
        await self._vm(machine.id).remove()

    async def list(self) -> Sequence[Listing]:
        return [
            Listing(Machine(folder.name), "running" if Vm(folder).process() else "stopped")
            for folder in sorted(home_folder("firecracker").iterdir())
        ]


def _drive(name: str, *, is_root: bool) -> dict[str, object]:
    return {"drive_id": name, "path_on_host": name, "is_root_device": is_root, "is_read_only": not is_root}


def _kvm_problem() -> str | None:
    if not os.path.exists(KVM):
        return f"Firecracker needs {KVM}. Turn on hardware virtualization, or use `local`."
    if not os.access(KVM, os.R_OK | os.W_OK):
        return f"You may not use {KVM}. Run `sudo usermod -aG kvm $USER`, and log in again."
    return None


def _failed_boot(console: bytes) -> ProviderError:
    lines = console.decode(errors="replace").strip().splitlines()
    causes = [line for line in lines if re.search("Error|panic -|not found", line)] or lines or ["no message"]
    return ProviderError(
        f"The VM did not boot: {causes[0].strip()[:300]}. Its kernel needs virtio block, vsock, ext4 and "
        "devtmpfs built in, and its image /bin/sh and Python."
    )
