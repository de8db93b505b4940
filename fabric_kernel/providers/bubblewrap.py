"""`bubblewrap`: Linux namespaces around this computer's own Python."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from fabric_kernel.config.mounts import OWN_FOLDER
from fabric_kernel.errors import UsageError
from fabric_kernel.providers.contract import Request
from fabric_kernel.providers.kept import KeptProvider, harmless_environment

HOME = "/home/sandbox"

_ISOLATION = ("--unshare-all", "--new-session", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# Only what programs need to run: the rest of /etc holds keys and password hashes.
_CONFIGURATION = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "timezone", "os-release"),
    *("passwd", "group", "nsswitch.conf", "hosts", "resolv.conf", "services", "protocols", "mime.types"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "pki/tls/certs", "pki/ca-trust"),
    *("crypto-policies", "fonts", "matplotlibrc"),
)
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT")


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
        return f"bubblewrap can't run here ({said}). Allow user namespaces, or use Docker or Podman."
    return None


class BubblewrapProvider(KeptProvider):
    name = "bubblewrap"
    summary = "this computer's Python, isolated by Linux namespaces"
    options = frozenset({"mount", "network"})

    def why_unusable(self) -> str | None:
        return _problem()

    def check_options(self) -> None:
        super().check_options()
        if isinstance(self.target.network, tuple):
            raise UsageError("bubblewrap can't allow only some hosts. Use --network true or --network false.")

    def launcher(self, request: Request) -> tuple[list[str], dict[str, str]]:
        # Or each kernel would list the fonts, parse the libraries and fetch its models again.
        env = harmless_environment() | {"HOME": HOME, "XDG_CACHE_HOME": f"{OWN_FOLDER}/layer/cache"}
        command = [shutil.which("bwrap") or "bwrap", *_ISOLATION, *_system_binds(), "--as-pid-1"]
        if self.target.network is not False:
            command.append("--share-net")
        command += ["--tmpfs", "/tmp", "--tmpfs", HOME]
        configuration = [f"/etc/{name}" for name in _CONFIGURATION]
        certificates = [env[name] for name in _CERTIFICATES if not env.get(name, "/etc/").startswith("/etc/")]
        for path in (*configuration, *certificates, "/sys/devices/system/cpu"):
            command += ["--ro-bind-try", path, path]
        keeper_needs = {sys.prefix, sys.base_prefix, str(Path(__file__).resolve().parent)}
        for path in sorted(keeper_needs - {"/", "/usr"}):
            command += ["--ro-bind", path, path]
        for mount in request.mounts:
            command += ["--ro-bind" if mount.read_only else "--bind", mount.source, mount.destination]
        # bubblewrap's own environment is readable from inside, so it gets nothing more than the sandbox.
        return command, env
