"""Help, errors, `init`, `config`, `setup` and `doctor`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pexpect
import pytest

from fabric_kernel import __version__
from fabric_kernel.cli import kernelspecs
from fabric_kernel.cli.table import COMMANDS, help_on
from fabric_kernel.commands import kept_data
from fabric_kernel.commands.table import COMMANDS as MAGICS
from fabric_kernel.commands.table import FOR_TERMINALS
from fabric_kernel.common.packages import retention
from fabric_kernel.config.images import default_image
from tests.support.engines import put_on_path
from tests.support.notebook import WAIT

REPOSITORY = Path(__file__).parents[2]


def test_help_and_mistakes(fabric):
    assert fabric("--version") == f"fabric {__version__}\n"
    overview = fabric("--help")
    for name, command in COMMANDS.items():
        assert f"  {name} " in overview and "%fabric" not in help_on(command)
    assert "--timeout DURATION" in fabric("exec", "--help")
    assert "Did you mean 'list'" in fabric("lst", code=2)
    assert "Did you mean '--image'" in fabric("create", "--imgae", "x", code=2)
    assert "`fabric exec COMMAND`" in fabric("exec", code=2)
    assert "no sandbox 'fab-0'" in fabric("stop", "--json", "--id", "fab-0", code=1) and not fabric.stdout
    assert fabric.json("snapshots") == {"snapshots": []}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("handoff e2b", "for a notebook: `%fabric handoff`"),
        ("--provider local create", "Put a command before it"),
        ("STOP --id a b", "ID is given twice"),
        ("stop b --id a", "ID is given twice"),
        ("exec 'echo a' --cwd", "--cwd needs a value"),
        ("detach fab-0", "use --id"),
        ("run script.py", "Pipe it in"),
    ],
)
def test_a_likely_slip_is_named(fabric, folder, line, message):
    (folder / "script.py").touch()
    assert message in fabric(*shlex.split(line), code=2)


def test_a_notebook_knows_which_commands_are_only_here():
    assert set(FOR_TERMINALS) == COMMANDS.keys() - MAGICS.keys()


def test_a_piped_file_may_begin_with_a_byte_order_mark(fabric):
    assert fabric("run", "--new", "-p", "subprocess", stdin="print(1)\r\n".encode("utf-8-sig")) == b"1\n"


def test_init_writes_a_file_that_config_reads(fabric, folder):
    fabric("init", "node")
    assert "exists" in fabric("init", code=1)
    config = fabric.json("config")
    assert (config["provider"], config["image"], config["mounts"]) == ("local", "node:22", [])
    (folder / ".fabric").write_text("\nimgae: x\n")
    assert "Did you mean 'image'" in fabric("config", code=1) and f"{folder}/.fabric" in fabric.stderr
    assert fabric.json("list")["sandboxes"] == []


def test_nothing_is_imported_from_the_workspace(folder):
    for name in ("typing", "__future__", "json", "asyncio", "pathlib", "platformdirs", "psutil"):
        (folder / f"{name}.py").write_text("raise SystemExit('imported')")
    command = [sys.executable, "-m", "fabric_kernel", "list", "--json"]
    assert json.loads(subprocess.check_output(command, cwd=folder))["sandboxes"] == []


def test_the_kernelspecs_are_those_that_ship():
    shipped = {
        path.parent.name: json.loads(path.read_text()) for path in REPOSITORY.glob("kernelspecs/*/*.json")
    }
    made = {
        kernelspecs.name_for(name): kernelspecs.spec_for(name, "python")
        for name in (None, *kernelspecs.PROVIDERS)
    }
    assert made == shipped


@pytest.fixture
def new_computer(tmp_path, monkeypatch):
    """No engine and no keys, and a package manager that installs a Podman which only takes notes."""
    calls, programs = tmp_path / "calls", tmp_path / "bin"
    put_on_path(tmp_path, "packaged", f'echo podman "$@" >>{calls}')
    copy = f"{shutil.which('cp')} {programs}/packaged {programs}/podman"
    put_on_path(tmp_path, "apt-get", f'echo apt-get "$@" >>{calls}; echo noise; {copy}')
    put_on_path(tmp_path, "sudo", 'exec "$@"')
    for name in [name for name in os.environ if name.startswith(("E2B_", "DAYTONA_", "SSH_", "XDG_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "PATH": programs,
        "HOME": tmp_path / "me",
        "JUPYTER_DATA_DIR": tmp_path / "data",
    }.items():
        monkeypatch.setenv(name, str(value))
    return calls


@pytest.mark.skipif(sys.platform != "linux", reason="fakes a Linux package manager")
def test_setup_installs_an_engine_only_when_the_user_agrees(fabric, folder, tmp_path, new_computer):
    (folder / ".env").write_text("E2B_API_KEY=e2b_key\n")
    done = fabric.json("setup")
    assert {"fabric", "fabric-e2b"} <= set(done["kernelspecs"]) and "DAYTONA_API_KEY" in done["skipped"][
        "daytona"
    ]
    spec = json.loads((tmp_path / "data/kernels/fabric-e2b/kernel.json").read_text())
    assert os.path.samefile(spec["argv"][0], sys.executable) and "e2b_key" not in str(spec)
    assert "apt-get install -y podman bubblewrap" in str(done["notes"])

    report = {each["name"]: each["reason"] for each in fabric.json("doctor")["providers"]}
    assert report["e2b"] is None and "fabric setup" in report["local"] and "not on PATH" in report["podman"]
    (folder / ".fabric").write_text("provider: podman\n")
    assert not fabric.json("doctor", code=1)["ok"]

    for answer in ("", "y"):
        assert not new_computer.exists()
        with pexpect.spawn(fabric.program, ["setup"], cwd=folder, timeout=WAIT) as terminal:
            terminal.expect_exact("[y/N]")
            terminal.sendline(answer)
            terminal.expect("Fabric is set up")
            terminal.expect(pexpect.EOF)
    calls = new_computer.read_text().splitlines()
    assert calls[0] == "apt-get install -y podman bubblewrap"
    assert any("pull" in call and call.endswith(default_image()) for call in calls)
    assert fabric.json("doctor")["ok"]


def test_package_layers_go_when_long_unused_or_over_their_limit(fabric_home, monkeypatch):
    monkeypatch.setattr(retention, "MAX_LAYER_BYTES", 2500)
    for name, days in {"new": 0, "used": 9, "crowded": 10, "running": 100, "old": 101}.items():
        layer = fabric_home / "packages" / "layers" / name
        layer.mkdir(parents=True)
        (layer / "module.py").write_bytes(bytes(1 if name == "old" else 1000))
        layer.with_suffix(".json").touch()
        os.utime(layer.with_suffix(".json"), (0, time.time() - days * 24 * 3600))
    surplus = [path.name for path in kept_data.surplus_layers({"running"})]
    assert surplus == ["crowded", "crowded.json", "old", "old.json"]
