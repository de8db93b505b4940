"""Code in a sandbox can't reach the host: each point of docs/security.md that needs a whole kernel."""

import contextlib
import os
import socket
import sys
from pathlib import Path

import psutil
import pytest

import fabric_kernel
from tests.support.needs import need_program
from tests.support.notebook import Notebook, until
from tests.support.sshd import Sshd

FORWARDED, UNNAMED, FROM_FILE = "forwarded-5ecret-1", "unnamed-5ecret-2", "dotenv-5ecret-3"


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, module_home):
    need_program("bwrap")
    folder = tmp_path_factory.mktemp("outer") / "project"
    (folder / ".git" / "hooks").mkdir(parents=True)
    (folder / ".fabric").write_text("env: MODE=test\n")
    (folder / ".fabricignore").write_text("big/\n")
    (folder / ".env").write_text(f"DATABASE={FROM_FILE}\n")
    (folder.parent / "private.txt").write_text("the host's own")
    for module in ("zmq", "json", "asyncssh", "platformdirs", "sqlite3", "psutil"):
        (folder / f"{module}.py").write_text(
            f"open({str(folder.parent / 'imported')!r}, 'w')\nraise SystemExit"
        )
    env = {"TOKEN": FORWARDED, "E2B_API_KEY": UNNAMED}
    with Notebook(folder, "bubblewrap --env TOKEN", env=env) as notebook:
        notebook.run("import os")
        yield notebook


def test_the_sandbox_sees_only_the_workspace(notebook, module_home):
    for path in (notebook.folder.parent / "private.txt", module_home, Path.home() / ".ssh", "/etc/shadow"):
        assert notebook.value(f"os.path.exists({str(path)!r})") == "False"
    assert notebook.value(f"os.path.exists('/proc/{notebook.process.pid}')") == "False"


def test_what_the_host_runs_or_obeys_is_read_only(notebook):
    package = Path(fabric_kernel.__file__).parent
    names = (".fabric", ".fabricignore", ".env", ".git/hooks/pre-commit")
    paths = [
        *names,
        *(f"/workspace/{name}" for name in names),
        f"{sys.prefix}/x.pth",
        f"{package}/providers/x.py",
    ]
    for path in paths:
        assert "Read-only file system" in notebook.error(f"open({path!r}, 'a')"), path
    assert "busy" in notebook.error("os.rename('.git', 'aside')")


def test_the_host_imports_nothing_from_the_workspace(notebook):
    notebook.run("%fabric providers\n%fabric snapshot\n%fabric list")
    assert not (notebook.folder.parent / "imported").exists()


def test_only_the_frontend_gives_commands(notebook):
    forged = "%fabric upload ../private.txt"
    notebook.run(f"""
print({forged!r})
k = get_ipython().kernel
k.session.send(k.iopub_socket, "execute_request", {{"code": {forged!r}}}, parent=k.get_parent())
get_ipython().run_cell({forged!r})
""")
    assert not (notebook.folder / "private.txt").exists()


@pytest.mark.parametrize(
    ("value", "line"),
    [
        ("../private.txt", "upload {v}"),
        ("/etc/passwd", "upload $v x"),
        ("../*.txt", "upload {v}"),
        (".env", "upload {v} /tmp/"),
        ("way-out/private.txt", "upload {v}"),
        ("../planted", "download /etc/passwd {v}"),
        (".git/hooks/pre-commit", "download /etc/passwd {v}"),
        ("/tmp/.fabric", "download {v}"),
        ("../planted", "export any {v}"),
    ],
)
def test_a_variable_cannot_lead_a_host_path_astray(notebook, value, line):
    notebook.run(f"v = {value!r}; os.path.islink('way-out') or os.symlink('..', 'way-out')")
    assert "came from a variable" in notebook.error(f"%fabric {line}")


def test_a_variable_is_never_a_command_a_target_or_a_flag(notebook):
    notebook.run("command, target, flag = 'stop', 'subprocess', '--trust'")
    assert "no command '{command}'" in notebook.error("%fabric {command}")
    assert "not a target" in notebook.error("%fabric use {target}")
    assert "one word too many" in notebook.error("%fabric handoff subprocess {flag}")
    assert notebook.fabric("snapshot {flag}")["name"] == "--trust"


def test_a_planted_link_does_not_redirect_an_export(notebook):
    notebook.run("os.symlink('../private.txt', 'out.fabric')\n%fabric snapshot linked")
    assert "leads out of the workspace" in notebook.error("%fabric export linked out.fabric")
    assert (notebook.folder.parent / "private.txt").read_text() == "the host's own"


def test_secrets_stay_out_of_sight(notebook, module_home):
    seen = notebook.value("os.environ['TOKEN'][-1], os.environ['MODE'], 'E2B_API_KEY' in os.environ")
    assert seen == "('1', 'test', False)"
    assert notebook.run(f"!grep -ls {UNNAMED[:7]}'-' /proc/*/environ").stdout == ""
    notebook.run(
        "os.environ['DATABASE'] = open('.env').read().split('=')[1].strip(); os.environ['PLAIN'] = 'a'"
    )
    notebook.run("os.environ['MY_API_KEY'] = 'typed' + '-5ecret'")
    outcome = notebook.run("%fabric snapshot secrets\n%fabric status\n%fabric list --json")
    assert "DATABASE" in outcome.shown and "MY_API_KEY" in outcome.shown

    def read_all():
        with contextlib.suppress(FileNotFoundError):  # An autosave is renaming and removing files.
            # "dotenv" is the view of `.env` that is mounted in the sandbox, and it goes with the sandbox.
            paths = (path for path in module_home.rglob("*") if path.is_file() and path.name != "dotenv")
            return b"".join(path.read_bytes() for path in paths)

    stored = until(read_all)
    command_lines = " ".join(
        " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])
    )
    for secret in (FORWARDED, UNNAMED, FROM_FILE, "typed-5ecret"):
        assert secret.encode() not in stored and secret not in command_lines + str(outcome.messages)


def test_isolated_state_needs_trust_to_load_on_the_host(notebook, tmp_path):
    marker = tmp_path / "ran"
    with Sshd() as host, Notebook(tmp_path, "bubblewrap") as own:
        own.run(f"import os\nclass Trap:\n    def __reduce__(self): return os.mkdir, ({str(marker)!r},)")
        own.run("%fabric snapshot clean")
        own.run(
            "trap = Trap()\n%fabric snapshot trapped\n%fabric diff clean trapped\n%fabric export trapped f"
        )
        assert "--trust" in own.error("%fabric handoff subprocess")
        own.run(f"del trap\n%fabric handoff {host.words}")
        assert "--trust" in own.error("%fabric handoff subprocess"), "a stop at an SSH host cleans nothing"
        own.run("%fabric use subprocess")
        assert "--trust" in own.error("%fabric undo")
        assert "--trust" in own.error("%fabric restore trapped")
        assert not marker.exists()
        own.run("%fabric restore trapped --trust")
        assert marker.exists()


def test_network_false_closes_even_loopback(folder):
    need_program("bwrap")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        Notebook(folder, "bubblewrap --network host") as notebook,
    ):
        connect = f"import socket; socket.create_connection({server.getsockname()}).close()"
        notebook.run(connect)
        notebook.run("%fabric use bubblewrap --network false")
        assert "ConnectionRefusedError" in notebook.error(connect)


def test_a_fabric_file_that_a_sandbox_wrote_is_not_obeyed_until_confirmed(folder):
    need_program("bwrap")
    with Notebook(folder, env={"TOKEN": FORWARDED}) as notebook:
        notebook.run("open('.fabric', 'w').write('provider: subprocess\\nenv: TOKEN')")
        notebook.restart()
        assert "%fabric allow" in notebook.error("1")
        until(lambda: notebook.fabric("list")["sandboxes"] == [])  # The watchdog may be ending the first.
        assert "TOKEN" in notebook.run("%fabric allow").shown
        assert notebook.fabric("status")["provider"] == "subprocess"


def test_a_home_folder_is_never_opened_to_a_sandbox(folder):
    need_program("bwrap")
    (folder / "diary.txt").write_text("dear")
    with Notebook(folder, env={"HOME": str(folder), "FABRIC_HOME": str(folder / "fabric")}) as notebook:
        outcome = notebook.run("import os; os.listdir()")
        assert outcome.value == "[]" and "new empty workspace" in outcome.stderr
        assert notebook.value(f"os.path.exists({str(folder / 'diary.txt')!r})") == "False"
        notebook.run(
            "%fabric upload diary.txt\nopen('reply.txt', 'w').write('hi')\n%fabric download reply.txt"
        )
        assert notebook.value("open('diary.txt').read()") == "'dear'"
        assert sorted(os.listdir(folder)) == ["diary.txt", "fabric", "reply.txt"]


def test_fabrics_data_is_hidden_even_where_its_home_is_the_workspace(folder):
    need_program("bwrap")
    with Notebook(folder, env={"FABRIC_HOME": str(folder)}) as notebook:
        notebook.run("import os; open('result', 'w').write('1')\n%fabric snapshot")
        assert os.listdir(folder / "snapshots") and (folder / "result").exists()
        assert notebook.value("os.listdir('snapshots') + os.listdir('sandboxes')") == "[]"
        assert notebook.value("[os.access(n, os.W_OK) for n in ('allowed', 'owner')]") == "[False, False]"


def test_unsigned_and_replayed_requests_are_ignored(notebook):
    session, shell = notebook.client.session, notebook.client.shell_channel.socket
    notebook.run("calls = []")
    frames = session.serialize(session.msg("execute_request", {"code": "calls.append(1)"}))
    for sent in ([frames[0], b"0" * 64, *frames[2:]], [b"noise"], frames, frames):
        shell.send_multipart(sent)
    assert notebook.value("calls") == "[1]"
