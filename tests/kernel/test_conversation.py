"""One conversation, held with stock ipykernel and with Fabric. A frontend must not be able to tell."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.notebook import WAIT, Notebook, until

CELLS = {
    "result": "21 * 2",
    "streams": "import sys\nprint('é名', flush=True); print('!', file=sys.stderr, flush=True); print(2)",
    "blank": "  \n",
    "comment": "# %fabric status",
    "string": "text = '''\n%fabric stop\n'''\ntext",
    "error": "def fail():\n    return 1 / 0\nfail()",
    "syntax error": "def (",
    "usage error": "%no_such_magic",
    "history": "In[1], Out[1], _1, len(In)",
    "shell": "!echo from a shell",
    "captured shell": "lines = !printf 'a\\nb'\nlines",
    "cell magic": "%%capture captured\nprint('hidden')",
    "await": "import asyncio\nawait asyncio.sleep(0, 'awaited')",
    "pager": "len?",
    "next input": "get_ipython().set_next_input('1 + 1')",
    "updates": "from IPython.display import *\nh = display(HTML('<b>1</b>'), display_id='one')\n"
    "h.update(Markdown('2')); clear_output(wait=True)",
    "main": "import os, sys\n__name__, os.path.basename(os.getcwd()), sys.argv[1], '' in sys.path",
    "pandas": "import pandas as pd\npd.DataFrame({'a': [1.5, None]})",
    "matplotlib": "import matplotlib.pyplot as plt\nplt.plot([1, 3, 2]);",
    "plotly": "import plotly.graph_objects as go\ngo.Figure(go.Bar(y=[1, 2])).show('plotly_mimetype')",
    "altair": "import altair as alt\nalt.Chart(pd.DataFrame({'a': [1]})).mark_bar().encode(x='a')",
    "widget": "import ipywidgets as w\nimage = w.Image(value=bytes(range(256)))\nimage",
}
_VARYING = r"[0-9a-f]{32}|0x[0-9a-f]+|ipykernel_\d+"


@pytest.fixture(scope="module")
def pair(tmp_path_factory, module_home):
    folder = tmp_path_factory.mktemp("project")
    # The first import builds a cache, and says so if that is slow.
    subprocess.run([sys.executable, "-c", "import matplotlib.pyplot"], check=True)
    with Notebook(folder, stock=True) as stock, Notebook(folder, "subprocess") as fabric:
        fabric.run("", silent=True)  # A cell that waited for the sandbox's start would show progress.
        yield stock, fabric


def as_seen(outcome):
    """What a frontend gets, without ids and with each stream's pieces joined."""
    seen = []
    for message in outcome.messages:
        kind, content = message["msg_type"], dict(message["content"])
        if kind == "stream" and seen[-1][0] == kind and seen[-1][1]["name"] == content["name"]:
            seen[-1][1]["text"] += content["text"]
        else:
            seen.append([kind, content, message["metadata"], [bytes(b).hex() for b in message["buffers"]]])
    reply = {key: value for key, value in outcome.reply.items() if key != "engine_info"}
    return json.loads(re.sub(_VARYING, "ID", json.dumps([seen, reply], default=str)))


def hold(pair, conversation):
    stock, fabric = ([as_seen(outcome) for outcome in conversation(notebook)] for notebook in pair)
    assert fabric == stock
    return fabric


@pytest.mark.parametrize("name", CELLS)
def test_cell(pair, name):
    hold(pair, lambda notebook: [notebook.attempt(CELLS[name])])


def test_options_of_a_request(pair):
    def conversation(notebook):
        yield notebook.attempt("print('quiet'); 1", silent=True)
        yield notebook.attempt("", silent=True)
        yield notebook.attempt("2", store_history=False)
        yield notebook.attempt("3", store_history=False, stop_on_error=False)
        yield notebook.attempt("n = 4", user_expressions={"good": "n + 1", "bad": "1 / 0"})
        yield notebook.attempt("input()", allow_stdin=False)

    hold(pair, conversation)


def test_questions(pair):
    def conversation(notebook):
        client = notebook.client
        notebook.run("fabrication = 'text'")
        yield notebook.finish(client.complete("fabricat"))
        yield notebook.finish(client.complete("'𝐚'; fabrication.up", 19))
        yield notebook.finish(client.inspect("fabrication"))
        yield notebook.finish(client.is_complete("for i in x:"))
        yield notebook.finish(client.comm_info("none"))
        yield notebook.finish(notebook.request("unheard_of_request", {}), channel=None)

    assert hold(pair, conversation)[0][1]["matches"] == ["fabrication"]


def test_kernel_info_and_one_session(pair):
    stock, fabric = (notebook.finish(notebook.client.kernel_info()).reply for notebook in pair)
    assert fabric["language_info"] == stock["language_info"]
    assert "debugger" in fabric["supported_features"]
    outcome = pair[1].run("print(1)\n%fabric status\n2")
    assert len({message["header"]["session"] for message in outcome.messages}) == 1
    until(pair[1].client.hb_channel.is_beating)
    pair[0].run("2")  # Keeps the counts level.


@pytest.mark.parametrize("stop_on_error", [True, False])
def test_cells_behind_a_failing_one(pair, stop_on_error, tmp_path):
    def conversation(notebook):
        gate = tmp_path / "gate"
        os.mkfifo(gate)
        failing = notebook.send(f"open({str(gate)!r}).read(); 1 / 0", stop_on_error=stop_on_error)
        queued = [notebook.send("'queued'"), notebook.client.is_complete("1"), notebook.send("'last'")]
        # An answer on another socket shows that the kernel has had time to take those in.
        notebook.finish(notebook.request("kernel_info_request", {}, "control"), "control")
        gate.write_text("")
        gate.unlink()
        return [*map(notebook.finish, [failing, *queued]), notebook.attempt("'after'")]

    statuses = [reply["status"] for _, reply in hold(pair, conversation)]
    assert statuses[1] == statuses[3] == ("aborted" if stop_on_error else "ok")


def test_input_and_passwords(pair):
    def conversation(notebook):
        request = notebook.send("import getpass\ninput('Name? ') + getpass.getpass()")
        for answer, secret in (("Zoë", False), ("!", True)):
            asked = notebook.client.get_stdin_msg(timeout=WAIT)
            assert (asked["content"]["password"], asked["parent_header"]["msg_id"]) == (secret, request)
            notebook.client.input(answer)
        outcome = notebook.finish(request)
        assert outcome.value == "'Zoë!'"
        return [outcome]

    hold(pair, conversation)


def await_blocked(pid):
    """Python sleeps through a signal that comes just before the system call. Not every system can tell."""
    process, runtime = psutil.Process(int(pid)), Path(f"/proc/{pid}/wchan")

    def is_blocked():
        return process.status() == psutil.STATUS_SLEEPING and "futex" not in runtime.read_text()

    until(lambda: not runtime.exists() or is_blocked())


@pytest.mark.parametrize("waiting", ["time.sleep(600)", "input()", "subprocess.run(['sleep', '600'])"])
def test_interrupt(pair, waiting):
    for notebook in pair:
        pid = notebook.value("__import__('os').getpid()")
        request = notebook.send(f"import subprocess, time\nprint('waiting', flush=True); {waiting}")
        notebook.await_text(request, "waiting")
        if waiting == "input()":
            notebook.client.get_stdin_msg(timeout=WAIT)
        else:
            await_blocked(pid)
        notebook.manager.interrupt_kernel()
        assert notebook.finish(request).reply["ename"] == "KeyboardInterrupt"
        assert notebook.value("1 + 1") == "2"


def test_a_widget_takes_binary_buffers(pair):
    def conversation(notebook):
        made = notebook.run("import ipywidgets\nbox = ipywidgets.Image()")
        update = {"method": "update", "state": {}, "buffer_paths": [["value"]]}
        content = {"comm_id": made.of("comm_open")[-1]["comm_id"], "data": update}
        yield notebook.finish(notebook.request("comm_msg", content, buffers=[b"\0\xff"]), channel=None)
        yield notebook.run("bytes(box.value)")

    assert "\\x00\\xff" in hold(pair, conversation)[1][0][2][1]["data"]["text/plain"]
