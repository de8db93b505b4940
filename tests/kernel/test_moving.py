"""The main job: a notebook moves to another machine half-way, and goes on."""

import json

from tests.support.needs import need_program
from tests.support.notebook import WAIT, Notebook, until
from tests.support.sshd import Sshd, make_key


def test_a_notebook_goes_on_at_an_ssh_host(folder, host):
    need_program("bwrap")
    for name in (".git", "data", "notebooks"):
        (folder / name).mkdir()
    (folder / "data" / "größe 1.csv").write_text("x\n1\n2\n")
    (helper := folder / "notebooks" / "helper.py").write_text("VALUE = 1\n")
    with Notebook(folder / "notebooks") as notebook:
        first = notebook.fabric("status")
        assert (first["provider"], first["isolated"], first["workspace"]) == ("bubblewrap", True, str(folder))
        notebook.run("import helper, pandas as pd, socket\nframe = pd.read_csv('../data/größe 1.csv')")
        notebook.run("same = frame\nclass Scale:\n    def of(self, x): return x * factor\nscale = Scale()")
        made = notebook.run("factor = 10; plug = socket.socket()").reply["execution_count"]
        widget = notebook.run("import ipywidgets\nipywidgets.IntSlider()").of("comm_open")[-1]["comm_id"]

        plan = notebook.fabric(f"handoff {host.words} --dry-run")
        assert "frame" in plan["carried"] and plan["files"] == 2 and not host.processes()
        assert "plug" in notebook.error(f"%fabric handoff {host.words} --strict")
        until(lambda: not host.processes())

        outcome = notebook.run(f"%fabric handoff {host.words} --json")
        moved = json.loads(outcome.stdout)
        assert (moved["provider"], moved["isolated"]) == ("ssh", False) and moved["bytes_sent"] > 0
        parts = moved["seconds_by_part"]
        assert all(0 < parts[part] < moved["seconds"] for part in ("files", "packages", "variables"))
        assert {"frame", "same", "scale", "Scale", "factor", "pd"} <= set(moved["carried"])
        assert [(each["name"], each["cell"]) for each in moved["not_carried"]] == [("plug", made)]
        assert not outcome.of("comm_close") and not outcome.of("comm_open")
        assert widget in [each["comm_id"] for each in outcome.of("comm_msg")]
        assert [each["id"] for each in notebook.fabric("list")["sandboxes"]] == [moved["sandbox_id"]]

        result = notebook.run("factor = 100; same is frame, int(scale.of(frame.x.sum()))")
        assert result.value == "(True, 300)"
        assert result.of("execute_result")[0]["execution_count"] == outcome.reply["execution_count"] + 2
        assert "image/png" in notebook.run("frame.plot();").of("display_data")[0]["data"]
        assert str(host.home) in notebook.value("import os; os.getcwd()")

        helper.write_text("VALUE = 2\n")
        assert notebook.value("import importlib; importlib.reload(helper).VALUE") == "2"
        notebook.run("pd.read_csv('../data/größe 1.csv').sum().to_csv('total.csv', header=False)")
        until(lambda: (folder / "notebooks" / "total.csv").exists())

        (outside := folder.parent / "outside.csv").write_text("y\n")
        failed = notebook.attempt("open('../../outside.csv')")
        assert "%fabric upload" in failed.stderr
        assert notebook.fabric(f"upload {outside}")["paths"] == ["outside.csv"]
        assert notebook.fabric("download 'out*.csv' ../data/")["bytes"] == 2

        outcome = notebook.run("%fabric use local --json")
        fresh = json.loads(outcome.stdout)
        assert widget in [each["comm_id"] for each in outcome.of("comm_close")]
        assert notebook.value("'frame' in dir()") == "False"
        notebook.fabric(f"restore {fresh['previous_snapshot']}")
        assert notebook.value("factor") == "100"
        until(lambda: not host.processes())


def test_a_failed_handoff_leaves_the_user_where_they_were(folder, host):
    # The limit also covers the imports before the first variable, which are slow on a busy machine.
    with Notebook(folder, "subprocess", env={"FABRIC_LOAD_TIMEOUT": "8s"}) as notebook:
        sandbox = notebook.fabric("status")["sandbox_id"]
        for fate, message in (("os.abort, ()", "SIGABRT"), ("time.sleep, (600,)", "no progress")):
            notebook.run(
                f"import os, time\nclass Bomb:\n    def __reduce__(self): return {fate}\nbomb = Bomb()"
            )
            error = notebook.error(f"%fabric handoff {host.words}")
            assert "'bomb'" in error and message in error
            assert notebook.value("type(bomb).__name__") == "'Bomb'"
            assert [each["id"] for each in notebook.fabric("list")["sandboxes"]] == [sandbox]
            until(lambda: not host.processes())


def test_a_failed_restore_elsewhere_leaves_the_files_as_they_were(folder, host):
    with Notebook(folder, "subprocess") as notebook:
        notebook.run("import os\nclass Bomb:\n    def __reduce__(self): return os.abort, ()\nbomb = Bomb()")
        notebook.run("open('result', 'w').write('old')\n%fabric snapshot early")
        notebook.run("open('result', 'w').write('new'); open('later', 'w').write('too')")
        assert "SIGABRT" in notebook.error(f"%fabric restore early --on {host.words}")
        assert notebook.value("open('result').read(), open('later').read()") == "('new', 'too')"
        until(lambda: not host.processes())


def test_a_kernel_whose_sandbox_cannot_start_still_takes_commands(folder):
    with Sshd(python=False) as bare, Notebook(folder, bare.words) as notebook:
        assert "no Python 3.10" in notebook.error("1")
        status = notebook.fabric("status")
        assert (status["provider"], status["sandbox_id"]) == ("ssh", None) and "no Python" in status[
            "problem"
        ]
        assert notebook.finish(notebook.client.complete("pri")).reply["matches"] == []
        notebook.fabric("handoff subprocess")
        assert notebook.value("1") == "1"


def test_a_passphrase_is_asked_through_the_frontend(folder, host):
    with host.authorized_keys.open("a") as keys:
        keys.write(make_key(key := folder.parent / "locked", "open sesame") + "\n")
    config = folder.parent / "config"
    config.write_text(f'IdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile "{host.known_hosts}"\n')
    line = f"%fabric use ssh://{host.target.address} --ssh-config {config} --identity {key}"
    with Notebook(folder, "subprocess") as notebook:
        assert notebook.attempt(line, allow_stdin=False).reply["ename"] == "AuthError"
        request = notebook.send(line)
        assert notebook.client.get_stdin_msg(timeout=WAIT)["content"]["password"] is True
        notebook.client.input("open sesame")
        outcome = notebook.finish(request)
        assert outcome.error is None and "sesame" not in str(outcome.messages)


def test_without_bubblewrap_cells_run_unisolated_and_the_user_is_told_once(folder, tmp_path):
    (tmp_path / "sh").symlink_to("/bin/sh")
    with Notebook(folder, env={"PATH": str(tmp_path)}) as notebook:
        told = notebook.run("1").stderr
        assert "not isolated" in told and "apt install bubblewrap" in told
        assert notebook.run("%fabric handoff --new").stderr == ""
        assert notebook.fabric("status")["provider"] == "subprocess"
        assert "no engine" in notebook.error("%fabric use local")


def test_an_editors_own_code_starts_no_sandbox_and_follows_the_notebook(folder, host):
    hidden = {"store_history": False, "stop_on_error": False}
    with Notebook(folder, host.words) as notebook:
        notebook.run("import builtins; builtins.editor_was_here = True", **hidden)
        assert notebook.fabric("list")["sandboxes"] == []
        assert notebook.value("editor_was_here") == "True"
        notebook.fabric("use subprocess")
        assert notebook.value("editor_was_here") == "True"


def test_exit_ends_the_kernel(folder):
    with Notebook(folder, "subprocess") as notebook:
        assert notebook.run("exit()").reply["payload"][0]["source"] == "ask_exit"
        until(lambda: not notebook.manager.is_alive())
