"""`create`, `exec`, `run`, `shell`, `detach` and `stop`, with an agent and on an image without Python."""

import json
import os
import signal
import subprocess

import pexpect
import psutil
import pytest

from fabric_kernel import Sandbox
from fabric_kernel.errors import NoPythonError
from fabric_kernel.sandbox.lifetime.record import all_records
from tests.support.engines import BARE_IMAGE, use_engine
from tests.support.needs import need_program
from tests.support.notebook import WAIT, Notebook, until
from tests.support.sshd import Sshd

SECRET = "s3cr3t 'value'\n$of two lines"


@pytest.fixture(params=["agent", "bare"])
def target(request, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    if request.param == "agent":
        need_program("bwrap")
        return ["--provider", "bubblewrap", "--env", "TOKEN"]
    use_engine("docker", monkeypatch)
    return ["--provider", "docker", "--image", BARE_IMAGE, "--env", "TOKEN"]


def command_lines():
    return [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]


def test_a_created_sandbox_behaves_in_a_pipeline(fabric, folder, target):
    (folder / ".git").mkdir()
    (inner := folder / "inner").mkdir()
    created = fabric("create", *target, cwd=inner).strip()
    assert [record.id for record in all_records()] == [created]

    line = 'printf %s "$TOKEN$MORE" >here; echo out; echo err >&2; exit 7'
    assert fabric("exec", "--env=MORE=a b", line, code=7) == "err\n" and fabric.stdout == "out\n"
    assert (inner / "here").read_text() == f"{SECRET}a b"
    data = os.urandom(3_000_000)
    assert fabric("exec", "cat", "--id", created, stdin=data) == data
    assert fabric("exec", "--cwd", "/", "sh", "-c", 'echo "$PWD$1"', "--json", "# $x") == "/# $x\n"
    done = fabric.json("run", "-l", "sh", stdin="echo é; exit 3", code=3)
    assert (done["exit_code"], done["stdout"]) == (3, "é\n")
    assert "timed out" in fabric("exec", "--timeout", "1s", "sleep 600", code=124)

    with fabric.start("exec", "yes") as flood:
        assert flood.stdout.readline() == b"y\n"
        flood.stdout.close()
        assert (flood.wait(WAIT), flood.stderr.read()) == (-signal.SIGPIPE, b"")
    mark = f"sleep 600.{os.getpid()}"
    with fabric.start("exec", f"{mark} & echo up; {mark}") as slow:
        assert slow.stdout.readline() == b"up\n"
        assert not any("s3cr3t" in line for line in command_lines())
        slow.send_signal(signal.SIGINT)
        assert (slow.wait(WAIT), slow.stderr.read()) == (-signal.SIGINT, b"")
    until(lambda: not any(mark in line for line in command_lines()))

    assert 500 < fabric.json("detach", "--for", "10m")["ends_in_seconds"] <= 600
    if BARE_IMAGE in target:
        assert "has no Python" in fabric("run", "print(1)", code=127)
        with pytest.raises(NoPythonError):
            Sandbox.resume(created)
    assert fabric.json("stop")["stopped"] == [created]
    assert "`fabric create`" in fabric("exec", "true", code=125)


def test_a_shell_is_a_real_terminal_and_is_removed_at_exit(fabric, folder, target):
    script = 'before=$(stty -g); "$@"; echo "code=$? $([ $before = $(stty -g) ] && echo restored)"'
    arguments = ["-c", script, "sh", fabric.program, "shell", *target]
    with pexpect.spawn("sh", arguments, cwd=folder, dimensions=(31, 91), timeout=WAIT) as terminal:
        terminal.expect(r"[#$] ")
        terminal.sendline('until [ "$(stty size)" = "31 91" ]; do sleep .1; done; echo "${#TOKEN} long"')
        terminal.expect(f"{len(SECRET)} long")
        terminal.setwinsize(40, 100)
        terminal.sendline('until [ "$(stty size)" = "40 100" ]; do sleep .1; done; echo re""sized')
        terminal.expect("resized")
        terminal.sendline("""sh -c 'echo as""leep; exec sleep 600'""")
        terminal.expect("asleep")
        terminal.sendintr()
        terminal.expect(r"[#$] ")
        terminal.sendline("touch made; exit 5")
        terminal.expect("code=5 restored")
    assert (folder / "made").exists() and not all_records()


def test_a_shell_is_ubuntu_unless_told_otherwise(fabric, monkeypatch):
    use_engine("docker", monkeypatch)
    subprocess.run(["docker", "tag", BARE_IMAGE, "ubuntu:latest"], check=True)
    try:
        assert fabric("shell", stdin="pwd; command -v python3", code=1) == ""
        assert fabric.stdout == "/workspace\n"
    finally:
        subprocess.run(["docker", "rmi", "ubuntu:latest"], check=True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_throwaway_sandbox_ends_with_its_command_line(fabric, number):
    with fabric.start("exec", "--new", "-p", "subprocess", "echo up; sleep 600") as process:
        assert process.stdout.readline() == b"up\n" and all_records()
        process.send_signal(number)
        assert process.wait(WAIT) == -number
    until(lambda: not all_records())


def test_remote_files_follow_and_a_notebook_or_program_can_take_the_sandbox(fabric, folder, tmp_path):
    with Sshd() as host:
        far = fabric.json("create", host.words, "--name", "far")["id"]
        near = fabric("create", "-p", "subprocess").strip()
        assert "fabric create" in fabric("exec", "true", code=125, cwd=tmp_path)
        (folder / "in").write_text("edited later")
        fabric("run", "-p", "ssh", "open('out', 'w').write(open('in').read())")
        assert (folder / "out").read_text() == "edited later"
        jobs = [fabric.start("exec", "-n", "--id", "far", f"echo {n} >job{n}") for n in range(3)]
        assert [job.communicate() for job in jobs] == [(b"", b"")] * 3
        assert sorted(os.listdir(folder)) == ["in", "job0", "job1", "job2", "out"]
        assert fabric("shell", "--id", near, stdin="pwd") == f"{folder}\n"

        with Notebook(folder, "subprocess") as notebook:
            notebook.run(f"%fabric attach {far}")
            cell = notebook.send(
                "import os, time; print('busy', flush=True)\n"
                "while not os.path.exists('go'): time.sleep(.05)\nx = 1"
            )
            notebook.await_text(cell, "busy")
            assert json.loads(fabric("detach", "--json", "--id", far))["kept"]
            assert "detached" in notebook.finish(cell).error
        fabric("exec", "--id", far, "touch go")
        with Sandbox.resume("far") as sandbox:
            assert sandbox.run_code("x").text == "1"
        until(lambda: not host.processes())


def test_a_home_folder_is_never_the_workspace(fabric, folder, monkeypatch):
    need_program("bwrap")
    monkeypatch.setenv("HOME", str(folder))
    (folder / "diary").touch()
    fabric("create", "bubblewrap")
    assert "new empty workspace" in fabric.stderr
    assert fabric("exec", "touch made; ls") == "made\n"


def test_a_remote_host_without_python_still_runs_commands(fabric, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    with Sshd(python=False) as host:
        words = ["exec", "-p", host.words, "--env", "TOKEN", "--setup", "true", 'cat; printf %s "$TOKEN"']
        assert fabric(*words) == SECRET and "files are not sent" in fabric.stderr


def test_a_profile_with_mounts_env_and_setup_reaches_the_sandbox(fabric, folder, tmp_path, monkeypatch):
    use_engine("docker", monkeypatch)
    monkeypatch.setenv("TOKEN", SECRET)
    for path in (folder / "src", tmp_path / "data"):
        path.mkdir()
        (path / "file").write_text(f"{path.name}\n")
    (folder / ".fabric").write_text(
        f"profile: python\nprovider: docker\nimage: {BARE_IMAGE}\nmount: ../data:/data:ro\nnetwork: false\n"
        "env: COLOR=#fff\nenv: TOKEN\nsetup: echo $COLOR >/etc/ready\n"
        "target: here subprocess --env WHERE=here\n"
    )
    config = fabric.json("config", cwd=folder / "src")
    assert [(each["source"], each["destination"]) for each in config["mounts"]] == [
        (str(folder / "src"), "/workspace/src"),
        (str(tmp_path / "data"), "/data"),
    ]
    assert (config["provider"], config["image"], config["network"]) == ("docker", BARE_IMAGE, False)
    assert config["env"] == {"COLOR": "#fff", "TOKEN": None} and "s3cr3t" not in fabric("config")
    assert "then run `fabric allow`" in fabric("create", code=1)
    fabric("allow")
    line = "cat src/file /data/file /etc/ready; ls /sys/class/net | grep -c eth; "
    line += "touch src/new || touch /data/new || touch new"
    assert fabric("exec", "--new", line) == "src\ndata\n#fff\n0\n" and (folder / "new").exists()
    assert fabric("exec", "-p", "here", "--network", "true", "echo $WHERE$COLOR") == "here#fff\n"
    assert not subprocess.check_output(["docker", "ps", "-aq", "--filter=label=fabric-id"])


def test_run_gives_a_programs_charts_and_its_output_up_to_a_timeout(fabric):
    fabric("create", "subprocess")
    code = (
        "import sys, matplotlib.pyplot as plt\n"
        "plt.bar(['a', 'b'], [1, 2]); plt.show(); print(input()); plt.plot([3, 4]); sys.exit(5)"
    )
    done = fabric.json("run", code, stdin="typed\n", code=5)
    assert (done["stdout"], done["stderr"]) == ("typed\n", "")
    assert [chart["type"] for chart in done["charts"]] == ["bar", "line"]
    assert [bar["value"] for bar in done["charts"][0]["elements"]] == [1, 2]
    assert all(result["png"].startswith("iVBOR") for result in done["results"])
    late = fabric.json("run", "-l", "sh", "--timeout", "1s", "echo so far; sleep 600", code=124)
    assert (late["stdout"], late["timed_out"], late["charts"]) == ("so far\n", True, [])
    fabric("stop")
