"""Private Docker and Podman engines that hold the test images, for tests and benchmarks.

Each context manager yields the environment variables that point the engine's CLI at it, and removes
the engine with all its containers afterwards. Neither touches this computer's own containers, and each
has a network of its own, from which neither it nor a container reaches anything.
"""

import atexit
import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.far_account import far_account
from tests.support.needs import CACHE, missing, need_program

KERNEL_IMAGE = "localhost/fabric-test:kernel"
"""Python 3.11 with ipykernel, ipywidgets, pandas and matplotlib."""
PYTHON_IMAGE = "localhost/fabric-test:python"
"""Python 3.11 and nothing else, not even pip."""
BARE_IMAGE = "localhost/fabric-test:bare"
"""A shell and the core utilities."""

REGISTRY = "127.0.0.1:5000"
"""Where an engine looks for `standins/registry.py`, on its own network."""


def image_archive():
    archive = CACHE / "images" / "images.tar"
    if os.name != "posix" or os.getuid() != 0:
        missing("root, for a private engine,")
    return archive if archive.exists() else missing("the archive of test images")


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.1)
    return result


def run(environment, *argv, check=True, **options):
    """Run a program with the engine's variables, and capture its output as text."""
    env = {**os.environ, **environment}
    done = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=180, **options)
    if check and done.returncode:
        raise RuntimeError(f"{shlex.join(map(str, argv))} failed: {done.stderr}")
    return done


def put_on_path(folder, name, script):
    """Write a shell script as a program, and return the PATH that finds it first."""
    program = Path(folder) / "bin" / name
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}


def point_at(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@contextlib.contextmanager
def engine_folder():
    """A folder with a path short enough for sockets, and a cgroup inside this run's memory limit."""
    folder = Path(tempfile.mkdtemp(prefix="fk-", dir="/tmp"))
    ours = re.search(r"^\d+:memory:(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    cgroup = f"{ours[1].rstrip('/')}/{folder.name.replace('_', 'x')}" if ours else None
    try:
        yield folder, cgroup
    finally:
        mounts = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
        for mount in sorted((path for path in mounts if path.startswith(f"{folder}/")), reverse=True):
            subprocess.run(["umount", "--lazy", mount], check=False)
        shutil.rmtree(folder, ignore_errors=True)
        for controller in Path("/sys/fs/cgroup").iterdir() if cgroup else ():
            for path, _, _ in os.walk(f"{controller}{cgroup}", topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(path)


class _Unpacked:
    """An engine's images as it stores them. Linking to them takes a tenth of the time of loading them."""

    def __init__(self, engine, store, layers, indexes):
        recipe = (CACHE / "images" / "recipe").read_text().split()[0]
        self._kept = CACHE / "images" / "unpacked" / f"{engine}-{recipe}"
        self._store, self._layers, self._indexes = store, layers, indexes

    def restore(self):
        return self._copy(self._kept, self._store)

    def keep(self):
        draft = self._kept.with_suffix(f".{os.getpid()}")
        if self._copy(self._store, draft):
            with contextlib.suppress(OSError):  # Another process was first.
                draft.rename(self._kept)
        shutil.rmtree(draft, ignore_errors=True)

    def _copy(self, source, destination):
        """False where there is nothing to copy, or the two are on different file systems."""
        destination.mkdir(parents=True)
        try:
            run({}, "cp", "--archive", "--link", source / self._layers, destination)
            run({}, "cp", "--archive", *(source / index for index in self._indexes), destination)
        except RuntimeError:
            shutil.rmtree(destination)
        return destination.exists()


def _private_network(folder):
    """The variable that holds the command with which to enter a new, empty network."""
    (folder / "net").touch()
    run({}, "unshare", f"--net={folder}/net", need_program("ip"), "link", "set", "lo", "up")
    return {"ENTER_ENGINE_NETWORK": f"nsenter --net={folder}/net"}


@contextlib.contextmanager
def private_docker():
    archive, dockerd = image_archive(), need_program("dockerd")
    need_program("docker")
    with engine_folder() as (folder, cgroup):
        environment = {"DOCKER_HOST": f"unix://{folder}/socket", "DOCKER_CONTEXT": ""}
        environment |= _private_network(folder)
        settings = {
            "hosts": [environment["DOCKER_HOST"]],
            "data-root": f"{folder}/data",
            "exec-root": f"{folder}/exec",
            "pidfile": f"{folder}/pid",
            "iptables": False,
            "ip-forward": False,
            "ip-masq": False,
            "shutdown-timeout": 1,
            **({"cgroup-parent": cgroup} if cgroup else {}),
        }
        if " 20." in run({}, dockerd, "--version").stdout:
            settings["deprecated-key-path"] = f"{folder}/key.json"
        (folder / "daemon.json").write_text(json.dumps(settings))
        unpacked = _Unpacked("docker", folder / "data", "overlay2", ["image"])
        restored = unpacked.restore()
        with (folder / "log").open("w") as log:
            # The daemon stops even if the tests are killed, and keeps its mounts to itself.
            command = ["setpriv", "--pdeathsig=TERM", "unshare", "--mount", "--propagation=slave"]
            command += [*environment["ENTER_ENGINE_NETWORK"].split(), dockerd]
            command.append(f"--config-file={folder}/daemon.json")
            daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        def answers():
            assert daemon.poll() is None, (folder / "log").read_text()
            return run(environment, "docker", "ps", check=False).returncode == 0

        try:
            wait_until(answers, "dockerd")
            if not restored:
                run(environment, "docker", "load", "--input", archive)
                unpacked.keep()
            yield environment
        finally:
            if left := run(environment, "docker", "ps", "--quiet", check=False).stdout.split():
                run(environment, "docker", "rm", "--force", *left, check=False)
            daemon.terminate()
            daemon.wait(60)


_PODMAN_SETTINGS = """\
[containers]
# The defaults raise hard limits, which not every machine allows.
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
# The host's network is the engine's private one.
netns = "host"
[engine]
# crun refuses hybrid cgroups.
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
"""


@contextlib.contextmanager
def private_podman():
    """A `podman` on PATH with storage of its own."""
    archive, podman = image_archive(), need_program("podman")
    with engine_folder() as (folder, cgroup):
        (folder / "containers.conf").write_text(_PODMAN_SETTINGS)
        (folder / "registries.conf").write_text(f'[[registry]]\nlocation = "{REGISTRY}"\ninsecure = true\n')
        network = _private_network(folder)
        parent = f"--cgroup-parent={cgroup}" if cgroup else ""
        # After an out-of-memory kill, conmon leaves a file in the current folder.
        script = f"""\
cd {folder}
if [ "$1" = run ]; then shift; set -- run {parent} "$@"; fi
exec {network["ENTER_ENGINE_NETWORK"]} {podman} \\
  --root={folder}/root --runroot={folder}/run --tmpdir={folder}/tmp "$@"
"""
        environment = {
            **put_on_path(folder, "podman", script),
            **network,
            "CONTAINERS_CONF": f"{folder}/containers.conf",
            "CONTAINERS_REGISTRIES_CONF": f"{folder}/registries.conf",
        }
        unpacked = _Unpacked("podman", folder / "root", "overlay", ["overlay-images", "overlay-layers"])
        try:
            if not unpacked.restore():
                run(environment, "podman", "load", "--input", archive)
                unpacked.keep()
            yield environment
        finally:
            run(environment, "podman", "rm", "--all", "--force", "--time=0", check=False)


@contextlib.contextmanager
def rootless_podman(image):
    """Yields the variables for a `podman` with one image that runs as another account, and that account."""
    account, podman = far_account(), need_program("podman")
    need_program("newuidmap")
    with engine_folder() as (folder, _):
        (folder / "containers.conf").write_text(_PODMAN_SETTINGS)
        network = _private_network(folder)
        os.chown(folder, account.pw_uid, account.pw_gid)
        script = f"""\
cd {folder}
exec {network["ENTER_ENGINE_NETWORK"]} \\
  setpriv --reuid={account.pw_uid} --regid={account.pw_gid} --clear-groups \\
  env -i PATH=/usr/sbin:/usr/bin HOME={folder} XDG_RUNTIME_DIR={folder} \\
  CONTAINERS_CONF={folder}/containers.conf {podman} "$@"
"""
        environment = put_on_path(folder, "podman", script)
        try:
            with subprocess.Popen(
                ["docker", "save", image], env=os.environ | _shared("docker"), stdout=subprocess.PIPE
            ) as archive:
                run(environment, "podman", "load", stdin=archive.stdout)
            yield environment, account
        finally:
            run(environment, "podman", "rm", "--all", "--force", "--time=0", check=False)
            run(environment, "podman", "system", "migrate", check=False)  # Ends its pause process.


_running = contextlib.ExitStack()
atexit.register(_running.close)


@functools.cache
def _shared(name):
    return _running.enter_context({"docker": private_docker, "podman": private_podman}[name]())


def use_engine(name, monkeypatch):
    """Point `docker` or `podman` at this test process's engine, which starts at its first use."""
    point_at(monkeypatch, _shared(name))
