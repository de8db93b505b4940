"""Docker and Podman for real, and a fake of Apple's `container`."""

import asyncio
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from fabric_kernel.config.target import EnvVar, Mount, Target
from fabric_kernel.errors import (
    NoPythonError,
    ProviderError,
    SandboxError,
    SandboxGoneError,
    UnavailableError,
    UsageError,
)
from fabric_kernel.providers import Machine
from fabric_kernel.testing import ProviderContract
from fabric_kernel.testing.machines import new_request, open_provider
from tests.support.cli_providers import LiveSandbox, Starter, destroy_after_a_killed_host, is_live
from tests.support.engines import (
    BARE_IMAGE,
    KERNEL_IMAGE,
    PYTHON_IMAGE,
    REGISTRY,
    point_at,
    rootless_podman,
    run,
    use_engine,
)
from tests.support.far_account import far_account, visible_folder
from tests.support.standins import registry as registry_program
from tests.support.standins.programs import Program

MEGABYTE = 1 << 20


def workspace(folder, *inner):
    return {"mounts": (Mount(str(folder), "/workspace"), *inner)}


class Engine:
    name: str
    real: str
    """The program that does the work."""

    @pytest.fixture
    def target(self, request, monkeypatch):
        if is_live(self.name, request):
            return Target(self.name)
        use_engine(self.real, monkeypatch)
        if self.name != self.real:
            request.getfixturevalue("program")
        return Target(self.name, image=KERNEL_IMAGE)

    def engine(self, *arguments):
        return run({}, self.real, *arguments).stdout.strip()

    @pytest.fixture
    def registry(self, target):
        argv = [*os.environ["ENTER_ENGINE_NETWORK"].split(), sys.executable, "-I", registry_program.__file__]
        with subprocess.Popen([*argv, REGISTRY], stdout=subprocess.PIPE) as server:
            assert server.stdout.readline()
            yield
            server.kill()


class ContainerTests(Engine, Starter, ProviderContract):
    async def test_mounts_limits_and_the_link_hold_in_an_image_with_only_python(self, start, tmp_path):
        root, data, nothing = tmp_path / 'a, "b" é', tmp_path / "data", tmp_path / "nothing"
        for folder in (root / "private", data, nothing):
            folder.mkdir(parents=True)
        for file in (root / ".fabric", root / "private" / "key", data / "rows"):
            file.write_text("kept")
        inner = (
            Mount(str(data), "/workspace/in/data", read_only=True),
            Mount(str(root / ".fabric"), "/workspace/.fabric", read_only=True),
            Mount(str(data), "/workspace/private/data"),
            Mount(str(nothing), "/workspace/private", read_only=True),
        )
        options = {"image": PYTHON_IMAGE, "cpus": 1.0, "memory": 300 * MEGABYTE, "network": False}
        sandbox = await start(workspace(root, *inner), **options)

        assert await sandbox.sh("pwd; cat in/data/rows; ls private; echo made > new") == "/workspace\nkept"
        assert (root / "new").read_text() == "made\n"
        assert (await sandbox.sh("touch in/data/rows .fabric")).count("Read-only file system") == 2
        limits = "cd /sys/fs/cgroup; cat memory.max cpu.max || cat memory/memory.limit_in_bytes cpu/*quota_us"
        assert (await sandbox.sh(limits)).split()[:2] == [str(300 * MEGABYTE), "100000"]
        assert await sandbox.through_link("ls /sys/class/net") == "lo"

    async def test_setup_runs_once_until_its_input_changes(self, start, shown, tmp_path):
        (tmp_path / "wanted.txt").write_text("one")
        setup = ("cp wanted.txt /usr/installed", "echo ran >> /tmp/runs; echo $MODE | tee /usr/mode")
        options = {"image": PYTHON_IMAGE, "setup": setup, "env": (EnvVar("MODE", "it's on"),)}
        state = "cat /usr/installed /usr/mode /tmp/runs"
        assert await (await start(workspace(tmp_path), **options)).sh(state) == "oneit's on\nran"
        assert f"Running `{setup[1]}`: it's on" in shown

        shown.lines.clear()
        assert await (await start(workspace(tmp_path), **options)).sh(state) == "oneit's on\nran"
        assert ("Running" in shown) == (self.name == "container")
        (tmp_path / "wanted.txt").write_text("two")
        assert await (await start(workspace(tmp_path), **options)).sh("cat /usr/installed") == "two"

    async def test_a_failed_setup_is_named_without_its_secrets(self, start, shown, provider, monkeypatch):
        monkeypatch.setenv("TOKEN", "s3cr'et")
        with pytest.raises(SandboxError, match=r"`echo denied: \$TOKEN; exit 3` failed: denied: \*\*\*\."):
            await start(setup=("echo denied: $TOKEN; exit 3",), env=(EnvVar("TOKEN"),))
        assert "s3cr" not in shown
        assert not await provider.list()

    async def test_python_comes_from_the_package_manager_once(self, start, shown, tmp_path):
        # No mirror is in reach, so this image's `apt-get` only puts back a Python that was moved away.
        installer = "case $* in *install*python3*) mv /opt/python3.11 /usr/bin; echo Unpacking;; esac"
        script = 'cd /usr/bin; mkdir -p /opt; mv python3.11 /opt; echo "$1" > apt-get; chmod +x apt-get'
        name, image = f"maker-{self.name}", f"localhost/fabric-test:apt-{self.name}"
        self.engine(
            "run", f"--name={name}", PYTHON_IMAGE, "sh", "-c", script, "sh", f"#!/bin/sh\n{installer}"
        )
        self.engine("commit", name, image)
        self.engine("rm", name)

        assert "not found" in await (await start({"needs_python": False}, image=image)).sh("python3 -V")
        for first in (True, False):
            shown.lines.clear()
            assert await (await start(workspace(tmp_path), image=image)).sh("python3 -c 'print(6*7)'") == "42"
            assert ("Preparing" in shown) == first

    async def test_an_image_without_python_is_refused_or_gives_a_terminal(self, start, provider):
        with pytest.raises(NoPythonError, match=r"no package manager.*python:3\.12"):
            await start(image=BARE_IMAGE)
        assert not await provider.list()

        sandbox = await start({"needs_python": False}, image=BARE_IMAGE)
        argv = sandbox.provider.terminal_command(sandbox.machine, ["sh", "-c", "test -t 0 && exit 5"])
        outer, inner = pty.openpty()
        with open(outer), open(inner):
            assert subprocess.run(argv, stdin=inner, stdout=inner).returncode == 5

        self.engine("stop", "--time=0", sandbox.machine.id)
        assert [entry.status for entry in await provider.list()] == ["stopped"]
        with pytest.raises(SandboxGoneError, match=r"stopped|killed"):
            await sandbox.sh("true")

    async def test_a_pull_shows_progress_and_a_bad_image_is_named(self, registry, start, shown, provider):
        with pytest.raises(ProviderError, match=rf"Can't pull {REGISTRY}/tiny:2.*manifest unknown.*Check"):
            await start(image=f"{REGISTRY}/tiny:2")
        with pytest.raises(ProviderError, match="can't run `sh`"):
            await start(image=f"{REGISTRY}/tiny:1")
        assert f"Pulling {REGISTRY}/tiny:1: " in shown
        assert not await provider.list()
        self.engine("rmi", f"{REGISTRY}/tiny:1")

    async def test_a_host_killed_in_mid_create_leaves_nothing(self, provider, tmp_path):
        assert not await destroy_after_a_killed_host(provider, "run", tmp_path)


class DockerLikeTests(ContainerTests):
    async def test_the_network_is_there_by_default(self, start):
        sandbox = await start()
        inspected = self.engine("inspect", "--format={{.HostConfig.NetworkMode}}", sandbox.machine.id)
        assert inspected in ("default", "bridge", "host")
        self.engine("pause", sandbox.machine.id)
        assert [entry.status for entry in await sandbox.provider.list()] == ["paused"]
        await sandbox.provider.attach(sandbox.machine)
        assert await sandbox.sh("python3 -c 'import ipykernel; print(1)'") == "1"

    async def test_files_belong_to_a_user_who_is_not_root(self, start, tmp_path, monkeypatch):
        root = tmp_path / "workspace"
        root.mkdir()
        os.chown(root, 1234, 567)
        monkeypatch.setattr(os, "getuid", lambda: 1234)
        monkeypatch.setattr(os, "getgid", lambda: 567)
        monkeypatch.setattr(os, "getgroups", lambda: [567, 890])
        (shared := root / "shared").write_text("the lab's data")
        os.chown(shared, 1, 890)
        shared.chmod(0o640)
        sandbox = await start(workspace(root), image=PYTHON_IMAGE, setup=('touch /usr/mine "$HOME/rc"',))
        assert await sandbox.sh("cat shared") == "the lab's data"
        assert (
            await sandbox.sh('touch new "$HOME/rc"; ls /usr/mine; id -u; whoami >/dev/null')
            == "/usr/mine\n1234"
        )
        assert ((root / "new").stat().st_uid, (root / "new").stat().st_gid) == (1234, 567)
        with pytest.raises(SandboxError, match="do that part in a cell"):
            await start(workspace(root), image=PYTHON_IMAGE, setup=("touch by-root",))

    async def test_a_forwarded_value_reaches_setup_but_not_the_saved_image(self, start, monkeypatch):
        monkeypatch.setenv("TOKEN", "s3cret")
        sandbox = await start(setup=("echo ${#TOKEN} > /usr/length",), env=(EnvVar("TOKEN"),))
        assert await sandbox.sh("cat /usr/length; echo $TOKEN") == "6"
        image = self.engine("inspect", "--format={{.Image}}", sandbox.machine.id)
        assert "s3cret" not in self.engine("inspect", image, sandbox.machine.id)

    async def test_a_gpu_that_is_not_there_is_named(self, start, provider):
        if Path("/dev/nvidia0").exists():
            pytest.skip("this computer has a GPU")
        with pytest.raises(UnavailableError, match="NVIDIA Container Toolkit"):
            await start(gpu="all")
        assert not await provider.list()

    async def test_an_interrupted_create_leaves_nothing(self, provider, monkeypatch):
        request, command = new_request(), provider.command

        def interrupt(*arguments):
            if arguments[0] == "run":
                asyncio.get_running_loop().call_later(0.05, creating.cancel)
            return command(*arguments)

        monkeypatch.setattr(provider, "command", interrupt)
        creating = asyncio.ensure_future(provider.create(request))
        await asyncio.wait([creating])
        await provider.destroy(Machine(request.id))
        assert not await provider.list()


class TestDocker(DockerLikeTests):
    name = real = "docker"

    async def test_a_stopped_engine_is_named(self, provider, tmp_path, monkeypatch):
        assert await provider.engine_problem() is None
        monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/socket")
        assert "systemctl start docker" in await provider.engine_problem()
        with pytest.raises(UnavailableError, match="Start Docker Desktop"):
            await provider.create(new_request())

    async def test_a_proxys_password_reaches_no_cell_and_no_image(self, start, shown, tmp_path, monkeypatch):
        proxies = {"httpsProxy": "http://me:s3cret@proxy.test:3128", "httpProxy": "http://proxy.test:3128"}
        (tmp_path / "config.json").write_text(json.dumps({"proxies": {"default": proxies}}))
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        sandbox = await start(setup=("env > /usr/seen-by-setup",))
        seen = await sandbox.sh("env; cat /usr/seen-by-setup")
        image = self.engine("inspect", "--format={{.Image}}", sandbox.machine.id)
        assert "s3cret" not in seen + self.engine("inspect", image, sandbox.machine.id)
        assert "http_proxy=http://proxy.test:3128" in seen
        assert "--env HTTPS_PROXY" in shown

    @pytest.mark.parametrize("made_in", ["default", "first"])
    async def test_a_container_is_found_after_the_context_changed(
        self, start, made_in, tmp_path, monkeypatch
    ):
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        self.engine("context", "create", "first", f"--docker=host={os.environ['DOCKER_HOST']}")
        self.engine("context", "create", "second", f"--docker=host=unix://{tmp_path}/socket")
        if made_in == "first":
            self.engine("context", "use", "first")
            monkeypatch.delenv("DOCKER_HOST")
        sandbox = await start()
        monkeypatch.delenv("DOCKER_HOST", raising=False)
        self.engine("context", "use", "second")
        later = open_provider(Target("docker"), tmp_path)
        assert await LiveSandbox(later, sandbox.machine).sh("echo there") == "there"
        await open_provider(Target("docker"), tmp_path).destroy(sandbox.machine)
        with pytest.raises(SandboxGoneError):
            await later.attach(sandbox.machine)


class TestPodman(DockerLikeTests):
    name = real = "podman"


class TestRootlessPodman(Starter):
    @pytest.fixture
    def target(self, monkeypatch):
        with rootless_podman(PYTHON_IMAGE) as (environment, account):
            point_at(monkeypatch, environment)
            monkeypatch.setattr(os, "getuid", lambda: account.pw_uid)
            yield Target("podman", image=PYTHON_IMAGE)

    async def test_setup_and_cells_write_as_the_user_and_no_limit_is_ignored(self, start):
        with visible_folder() as root:
            os.chown(root, os.getuid(), far_account().pw_gid)
            sandbox = await start(workspace(root), setup=("touch /usr/installed by-setup",))
            assert await sandbox.through_link("id -u; ls /usr/installed; touch /workspace/by-cell") == (
                "0\n/usr/installed"
            )
            assert {path.name: path.stat().st_uid for path in root.iterdir()} == dict.fromkeys(
                ["by-setup", "by-cell"], os.getuid()
            )
        # The account has no session, so no cgroup is delegated to it.
        with pytest.raises(UsageError, match="can't enforce --memory"):
            await start(memory=300 * MEGABYTE)


class TestApple(ContainerTests):
    name, real = "container", "docker"

    @pytest.fixture
    def program(self, tmp_path_factory, monkeypatch):
        return Program.install("container", tmp_path_factory.mktemp("apple"), monkeypatch)

    async def test_both_listing_formats_and_a_stopped_service(self, program, provider, machine):
        for old_format in (True, False):
            program.set("old_format", old_format)
            assert [(row.machine.id, row.status) for row in await provider.list()] == [
                (machine.id, "running")
            ]
        program.set("stopped", True)
        assert "Run `container system start`" in await provider.engine_problem()
        with pytest.raises(UnavailableError):
            await provider.create(new_request())
        program.set("stopped", False)
        assert await provider.engine_problem() is None


@pytest.mark.parametrize(
    ("target", "complaint"),
    [
        (Target("podman", gpu="A100"), "--gpu all"),
        (Target("docker", image="--privileged"), "not the name of an image"),
        (Target("container", gpu="1"), "can't honour --gpu"),
        (Target("container", cpus=1.5), "--cpus 2"),
    ],
)
def test_options_that_an_engine_cannot_honour_are_refused(target, complaint, tmp_path):
    with pytest.raises(UsageError, match=complaint):
        open_provider(target, tmp_path).check_options()


@pytest.mark.parametrize("name", ["docker", "podman", "container", "kubernetes", "sbx", "smolvm"])
async def test_a_missing_program_is_named(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    provider = open_provider(Target(name), tmp_path)
    assert "Install" in provider.why_unusable()
    assert await provider.engine_problem() == provider.why_unusable()
    with pytest.raises(UnavailableError, match="is not on PATH"):
        await provider.create(new_request())
