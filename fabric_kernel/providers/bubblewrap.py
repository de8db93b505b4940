"""`bubblewrap`: Linux namespaces around this computer's own Python."""

from __future__ import annotations

import asyncio
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from fabric_kernel.common.packages.pip_settings import mirrors
from fabric_kernel.common.processes import descendants
from fabric_kernel.config.hosts import loopback_ports
from fabric_kernel.config.mounts import OWN_FOLDER
from fabric_kernel.errors import ProviderError, SandboxGoneError
from fabric_kernel.providers import own_network
from fabric_kernel.providers.contract import Machine, Request
from fabric_kernel.providers.kept import KeptProvider, harmless_environment, keepers_folder

HOME = "/home/sandbox"

_LATE_MOUNT = Path(__file__).resolve().with_name("late_mount.py")
_ISOLATION = ("--unshare-all", "--new-session", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# Only what programs need to run: the rest of /etc holds keys and password hashes.
_CONFIGURATION = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "timezone", "os-release"),
    *("passwd", "group", "nsswitch.conf", "hosts", "resolv.conf", "services", "protocols", "mime.types"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "pki/tls/certs", "pki/ca-trust"),
    *("crypto-policies", "fonts", "matplotlibrc"),
)
_FONTS = (".fonts", ".local/share/fonts", ".config/fontconfig")
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT")

_APPARMOR_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_APPARMOR_FIX = (
    "AppArmor denies it user namespaces, as on Ubuntu 24.04. Allow them for bubblewrap alone: "
    "`sudo apt install apparmor-profiles && "
    "sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
    "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict`, then restart the kernel."
)

_DEVICES = Path("/dev")
# NVIDIA's, AMD's and WSL's devices for computing. None of them controls a display.
_GPUS = ("nvidia[0-9]*", "nvidiactl", "nvidia-uvm*", "nvidia-caps", "kfd", "dxg")
_GPU_DESCRIPTIONS = ("bus/pci", "class/drm", "class/kfd", "devices", "module/nvidia", "module/nvidia_uvm")
_GPU_CHOICE = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def _gpu_binds() -> list[str]:
    """Arguments that show this computer's GPUs, and the parts of /sys where their libraries look for them."""
    patterns = (*_GPUS, "dri/renderD*") if (_DEVICES / "kfd").exists() else _GPUS
    arguments = []
    for device in (device for pattern in patterns for device in _DEVICES.glob(pattern)):
        arguments += ["--dev-bind-try", str(device), f"/dev/{device.relative_to(_DEVICES)}"]
    for name in _GPU_DESCRIPTIONS if arguments else ():
        arguments += ["--ro-bind-try", f"/sys/{name}", f"/sys/{name}"]
    return arguments


def _system_binds() -> list[str]:
    arguments = []
    for path in _SYSTEM:
        if os.path.islink(path):
            arguments += ["--symlink", os.readlink(path), path]
        else:
            arguments += ["--ro-bind-try", path, path]
    return arguments


@functools.cache
def _problem() -> str | None:
    if sys.platform != "linux":
        return "bubblewrap needs Linux. Use `local` with Docker, Podman or Apple's container."
    if not (bwrap := shutil.which("bwrap")):
        return "bubblewrap is not installed. Install it, as in `sudo apt install bubblewrap`."
    trial = subprocess.run(
        [bwrap, *_ISOLATION, *_system_binds(), "/bin/sh", "-c", ":"], capture_output=True, env={}
    )
    if trial.returncode:
        said = trial.stderr.decode(errors="replace").strip()
        restricted = _APPARMOR_RESTRICTION.exists() and _APPARMOR_RESTRICTION.read_text().strip() == "1"
        fix = _APPARMOR_FIX if restricted else "Allow user namespaces, or use Docker or Podman."
        return f"bubblewrap can't run here ({said}). {fix}"
    return None


class BubblewrapProvider(KeptProvider):
    name = "bubblewrap"
    summary = "this computer's Python, isolated by Linux namespaces"
    options = frozenset({"mount", "network"})

    _has_own_network = False

    def why_unusable(self) -> str | None:
        return _problem()

    async def create(self, request: Request) -> Machine:
        """Keeps the sandbox off this computer's loopback and abstract sockets, where the system can."""
        self._has_own_network = (
            not self.target.is_offline and self.target.network != "host" and own_network.is_possible()
        )
        if not self._has_own_network:
            return await super().create(request)
        ports = asyncio.get_running_loop().run_in_executor(None, self._named_ports)
        machine, problem = Machine(request.id), None
        with self._launch(request) as output:
            await self._expect(output, "isolated")  # The network is connected while the keeper starts.
            try:
                keeper = descendants(int(self._file(machine.id, ".pid").read_text()))[0]
                with self._reach(machine.id) as lifeline:
                    await own_network.connect(keeper, lifeline, await ports)
            except (ProviderError, SandboxGoneError, OSError, IndexError) as error:
                problem = error
            await self._expect(output, "ready")
        if not problem:
            return machine
        self.host.reporter.notice(
            f"Cells can reach this computer's loopback, since a network of their own failed ({problem}). "
            "`--network false` closes it, and `--network host` accepts it."
        )
        await self.destroy(machine)
        self._has_own_network = False
        return await super().create(request)

    async def cover(self, machine: Machine, source: str, paths: Sequence[str]) -> None:
        if (keeper := self._keeper(machine.id)) and (inside := descendants(keeper)):
            command = [sys.executable, "-I", "-S", str(_LATE_MOUNT), str(inside[0]), source, *paths]
            await asyncio.to_thread(subprocess.run, command, capture_output=True, env={})

    def _named_ports(self) -> set[tuple[str, int]]:
        """The loopback ports to which the user's settings send cells: a proxy, an index, a URL in `--env`."""
        given = [
            self.host.secrets.get(each.name) or "" if each.value is None else each.value
            for each in self.target.env
        ]
        return loopback_ports([*harmless_environment().values(), *mirrors(os.environ).values(), *given])

    def launcher(self, request: Request) -> tuple[list[str], dict[str, str]]:
        # The cache outlasts the sandbox, so that font lists and downloaded models survive a restart.
        env = harmless_environment() | {"HOME": HOME, "XDG_CACHE_HOME": f"{OWN_FOLDER}/layer/cache"}
        env |= {name: os.environ[name] for name in _GPU_CHOICE if name in os.environ}
        command = [shutil.which("bwrap") or "bwrap", *_ISOLATION, *_system_binds(), "--as-pid-1"]
        if not (self.target.is_offline or self._has_own_network):
            command.append("--share-net")
        command += ["--tmpfs", "/tmp", "--tmpfs", HOME, *_gpu_binds()]
        configuration = [f"/etc/{name}" for name in _CONFIGURATION]
        certificates = [env[name] for name in _CERTIFICATES if not env.get(name, "/etc/").startswith("/etc/")]
        for path in (*configuration, *certificates, "/sys/devices/system/cpu"):
            command += ["--ro-bind-try", path, path]
        if self._has_own_network:
            resolver, settings = keepers_folder() / "resolv.conf", own_network.resolver_settings()
            resolver.touch()
            if resolver.read_bytes() != settings:
                resolver.write_bytes(settings)  # In place: replacing it would unmount it in other sandboxes.
            command += ["--ro-bind", str(resolver), "/etc/resolv.conf"]
        for name in _FONTS:
            command += ["--ro-bind-try", os.path.expanduser(f"~/{name}"), f"{HOME}/{name}"]
        keeper_needs = {sys.prefix, sys.base_prefix, str(Path(__file__).resolve().parent)}
        for path in sorted(keeper_needs - {"/", "/usr"}):
            command += ["--ro-bind", path, path]
        for mount in request.mounts:
            command += ["--ro-bind" if mount.read_only else "--bind", mount.source, mount.destination]
        if self._has_own_network:
            command += ["/bin/sh", "-c", 'echo isolated; exec "$@"', "sh"]
        # bubblewrap's own environment is readable from inside, so it gets nothing more than the sandbox.
        return command, env
