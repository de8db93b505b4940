"""The extension in a stock ipykernel."""

import json

import psutil
import pytest

from fabric_kernel.sandbox.lifetime.record import all_records
from tests.support.needs import need_program
from tests.support.notebook import Notebook, until
from tests.support.sshd import Sshd

WHERE = "import os; os.getpid()"


@pytest.fixture(scope="module")
def away(tmp_path_factory, module_home):
    """A notebook that loaded the extension and went over SSH, all in one cell."""
    with Sshd() as host, Notebook(tmp_path_factory.mktemp("project"), stock=True) as notebook:
        notebook.run("import os\ndef double(n): return 2 * n * factor\nfactor = 1")
        first = notebook.run(
            "%load_ext fabric_kernel\npids = [os.getpid()]\n"
            f"%fabric handoff {host.words}\npids.append(os.getpid())\n"
            "%fabric status\ndouble(21), len(set(pids))"
        )
        assert (first.value, "Cells run on ssh://" in first.shown) == ("(42, 2)", True)
        yield notebook


def test_cells_reach_the_sandbox_untransformed(away):
    assert away.value(WHERE) != str(away.process.pid)
    outcome = away.run(
        "import asyncio, sys\nawait asyncio.sleep(0)\nlines = !echo $factor\n%time print(lines)\n"
        "print('é', file=sys.stderr)\n'value'"
    )
    assert outcome.stdout.startswith("['1']\nCPU times")
    assert outcome.stderr == "é\n"
    number = outcome.reply["execution_count"]
    assert outcome.of("execute_result")[0]["execution_count"] == number
    assert away.value(f"Out[{number}], _, In[{number}][:14]") == "('value', 'value', 'import asyncio')"
    assert away.run("%%bash\necho $((6 * 7))").stdout == "42\n"
    assert away.run("1;").value is None
    assert "double(n)" in away.run("double?").reply["payload"][0]["data"]["text/plain"]
    asked = away.run("only_there = 5", user_expressions={"it": "only_there"}).reply["user_expressions"]
    assert asked["it"]["data"] == {"text/plain": "5"}


def test_charts_and_display_updates_arrive_in_order(away):
    outcome = away.run(
        "from IPython.display import HTML, clear_output\nimport matplotlib.pyplot as plt\n"
        "handle = display(HTML('<b>1</b>'), display_id=True)\nhandle.update(HTML('<b>2</b>'))\n"
        "clear_output(wait=True)\nplt.plot([1, 2]);"
    )
    kinds = [each["msg_type"] for each in outcome.messages if each["msg_type"] not in ("status", "stream")]
    assert kinds == ["execute_input", "display_data", "update_display_data", "clear_output", "display_data"]
    (first, chart), (update,) = outcome.of("display_data"), outcome.of("update_display_data")
    assert (update["data"]["text/html"], update["transient"]) == ("<b>2</b>", first["transient"])
    assert "image/png" in chart["data"]


def test_errors_fail_the_cell_with_no_frame_of_fabrics(away):
    failed = away.attempt("double(None)\n%fabric snapshot never")
    assert failed.error.startswith("TypeError: unsupported operand")
    (shown,) = failed.of("error")
    assert shown["traceback"] == failed.reply["traceback"]
    assert "double" in "".join(shown["traceback"]) and "fabric_kernel" not in "".join(shown["traceback"])
    assert away.fabric("snapshots")["snapshots"] == []
    assert away.error("x = (").startswith(("SyntaxError", "_IncompleteInputError"))
    for cell, start in [
        ("%fabric handof x", "UsageError: There is no command 'handof'. Did you mean 'handoff'?"),
        ("if 1:\n    %fabric status", "UsageError: Line 2: %fabric runs only at the top level"),
        ("%fabric restore nothing", "NotFoundError: "),
    ]:
        outcome = away.attempt(cell)
        assert outcome.error.startswith(start) and len(outcome.reply["traceback"]) == 1


def test_a_cells_output_is_shown_again(away):
    away.attempt("print('kept'); display({'text/html': '<b>b</b>'}, raw=True); 1 / 0")
    again = away.run("%fabric output")
    assert again.stdout == "kept\n" and "ZeroDivisionError" in again.stderr
    assert again.of("display_data")[0]["data"] == {"text/html": "<b>b</b>"}


def test_input_and_interrupts(away):
    request = away.send("import getpass; input('name? '), getpass.getpass('key? ')", allow_stdin=True)
    for prompt, secret in (("name? ", False), ("key? ", True)):
        assert away.client.get_stdin_msg(timeout=60)["content"] == {"prompt": prompt, "password": secret}
        away.client.input(prompt[0])
    assert away.finish(request).value == "('n', 'k')"
    assert away.attempt("input()", allow_stdin=False).error.startswith("StdinNotImplementedError")

    request = away.send("input()", allow_stdin=True)
    away.client.get_stdin_msg(timeout=60)
    away.manager.interrupt_kernel()
    assert away.finish(request).error.startswith("KeyboardInterrupt")

    request = away.send(
        "import time\ntry:\n    print('go', flush=True); time.sleep(99)\nexcept KeyboardInterrupt: caught = 1"
    )
    away.await_text(request, "go")
    away.manager.interrupt_kernel()
    assert away.finish(request).error is None
    assert away.value("caught") == "1"


def test_completion_and_help_come_from_where_cells_run(away):
    away.run("%config Completer.use_jedi = False\nmade_in_the_sandbox = 'text'")
    assert away.finish(away.client.complete("x = made_in")).reply["matches"] == ["made_in_the_sandbox"]
    assert away.finish(away.client.complete("%fabric handoff ho")).reply["matches"] == ["host"]
    assert away.finish(away.client.inspect("made_in_the_sandbox")).reply["found"]


def test_a_sandbox_makes_the_host_run_nothing(away):
    away.run(
        "shell = get_ipython()\nshell.payload_manager.write_payload({'source': 'ask_exit'})\n"
        "for kind in ('stream', 'display_data', 'error', 'execute_result', 'comm_open'):\n"
        "    odd = {'text': 1, 'data': [], 'traceback': 7, 'target_name': 'x'}\n"
        "    shell.kernel.send_response(shell.kernel.iopub_socket, kind, odd)\n"
        "print('%fabric stop')"
    )
    assert away.error("raise SystemExit(type('X', (Exception,), {}))").startswith("SystemExit")
    assert away.fabric("status")["provider"] == "ssh"


def test_a_crash_and_undo_go_back_to_the_autosave(away):
    away.run("kept = 1\n%fabric snapshot one")
    away.run("kept = 2")
    away.run("%fabric undo")
    assert away.error("os._exit(3)").startswith("KernelDiedError")
    assert away.value("kept") == "1"


def test_the_hosts_own_state_goes_out_and_comes_back_under_the_trust_rule(folder):
    need_program("bwrap")
    with Notebook(folder, stock=True) as notebook:
        notebook.run("%load_ext fabric_kernel")
        host = notebook.value(WHERE)
        notebook.run("class Point: x = 1\npoint = Point()\nopen('out.txt', 'w').write('first')")
        assert {"Point", "point"} <= set(notebook.fabric("snapshot start")["carried"])
        notebook.run("point.x = 2")
        notebook.run("later = 3; open('out.txt', 'w').write('second')")
        assert "not autosaved" in notebook.error("%fabric undo")
        assert "Cells run on the host now" in notebook.error("%fabric exec ls")
        assert notebook.fabric("restore start")["provider"] == "host"
        assert notebook.value("point.x, 'later' in dir(), open('out.txt').read()") == "(1, False, 'first')"
        printed = notebook.run("get_ipython().run_line_magic('fabric', 'status --json')").stdout
        assert json.loads(printed)["isolated"] is False

        assert notebook.fabric("handoff bubblewrap")["isolated"]
        notebook.run("point.x = 5; open('asyncssh.py', 'w').write('open(\"planted\", \"w\")')")
        with Sshd() as sshd:
            notebook.run(f"%fabric handoff {sshd.words}")
            assert not (folder / "planted").exists()
            assert notebook.error("%fabric handoff host").startswith("TrustError")
            assert notebook.value(WHERE) != host
            back = notebook.run(
                "point.x += 1\n%fabric handoff host --trust\nimport asyncio\nawait asyncio.sleep(0)\n"
                "point.x, isinstance(point, Point), os.getpid()"
            )
            assert back.value == f"(6, True, {host})"
            assert notebook.value(f"Out[{back.reply['execution_count']}][0]") == "6"
            until(lambda: not sshd.processes())
        assert all_records() == []


def test_reload_unload_and_exit_leave_nothing_running(folder):
    threads = "import threading; [each for each in threading.enumerate() if each.name == 'fabric']"
    with Notebook(folder, stock=True) as notebook:
        notebook.run("%load_ext fabric_kernel\n%fabric handoff subprocess\nprecious = 1")
        reloaded = notebook.run("import os\n%reload_ext fabric_kernel\n%fabric status")
        assert "Cells run on host" in reloaded.shown and "%fabric restore before-stop" in reloaded.stderr
        assert all_records() == []
        notebook.run("%%fabric subprocess\npass")
        assert notebook.value("%fabric restore before-stop\nprecious") == "1"
        notebook.run("%unload_ext fabric_kernel")
        assert (all_records(), notebook.value(threads)) == ([], "[]")
        assert notebook.error("%fabric status").startswith("UsageError: Line magic function")
        notebook.run("%load_ext fabric_kernel")
        sandbox = int(notebook.value(f"%fabric use subprocess\n{WHERE}"))
    until(lambda: not all_records() and not psutil.pid_exists(sandbox))


def test_a_restore_on_the_host_names_the_way_back_to_the_sandboxs_state(folder):
    with Notebook(folder, stock=True) as notebook:
        notebook.run("%load_ext fabric_kernel\nx = 'host'\n%fabric snapshot start")
        notebook.run("%fabric handoff subprocess\nx = 'sandbox'")
        card = notebook.run("%fabric restore start --on host").shown
        notebook.run(next(part for part in card.split("`") if part.startswith("%fabric restore")))
        assert notebook.value("x") == "'sandbox'"
