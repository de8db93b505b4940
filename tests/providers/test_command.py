import shlex

import pytest

from fabric_kernel import Sandbox
from fabric_kernel.config.target import Target
from fabric_kernel.errors import TransientError, UnavailableError, UsageError
from fabric_kernel.testing import ProviderContract
from tests.support.cli_providers import Starter
from tests.support.standins.machines import FakeMachine


class TestCommand(Starter, ProviderContract):
    @pytest.fixture
    def place(self, tmp_path_factory):
        machine = FakeMachine(tmp_path_factory.mktemp("place"))
        yield machine
        machine.destroy()

    @pytest.fixture
    def target(self, place):
        variables = [f"{name}={value}" for name, value in place.env.items()]
        return Target("command", exec=shlex.join(["env", "-i", "-C", str(place.home), *variables]))

    async def test_braces_stand_for_one_line_of_shell(self, start, target, place):
        # As with ssh: a greeting, then a shell that reads the command.
        sandbox = await start(exec=f"""{target.exec} sh -c 'echo Welcome; eval "$0"' {{}}""")
        assert await sandbox.through_link('echo "it\'s" $HOME') == f"it's {place.home}"

    async def test_a_launcher_that_fails_is_quoted(self, start):
        sandbox = await start(exec="sh -c 'echo srun: error: Invalid partition >&2; exit 1'")
        with pytest.raises(TransientError, match="srun: error: Invalid partition"):
            await sandbox.through_link("true")

    async def test_a_bad_exec_is_named(self, start):
        with pytest.raises(UsageError, match="needs --exec"):
            await start(exec=None)
        with pytest.raises(UsageError, match="no closing quotation"):
            await start(exec="srun 'a")
        with pytest.raises(UnavailableError, match="Can't find `no-such-launcher`"):
            await start(exec="no-such-launcher --flag")


def test_a_launcher_that_fails_leaves_no_stray():
    with pytest.raises(TransientError, match="ended with code 1"):
        Sandbox.create("command", exec="false")
    assert Sandbox.list() == []


def test_a_launcher_passes_on_only_what_is_named(monkeypatch, tmp_path):
    launcher = tmp_path / "srun"
    launcher.write_text(f"#!/bin/sh\nenv > {tmp_path}/seen; exit 1")
    launcher.chmod(0o755)
    names = ["NAMED", "SLURM_CONF", "E2B_API_KEY", "AWS_SECRET_ACCESS_KEY"]
    for name in names:
        monkeypatch.setenv(name, "1")
    with pytest.raises(TransientError):
        Sandbox.create("command", exec=str(launcher), env="NAMED")
    assert [name for name in names if f"{name}=1" in (tmp_path / "seen").read_text()] == names[:2]
