"""No fault leaves a cell without its reply, and the log tells what happened."""

import pytest

from tests.support.notebook import Notebook


@pytest.fixture(scope="module")
def notebook(module_home, tmp_path_factory):
    env = {"FABRIC_LOG": "debug", "TOKEN": "secret-4711", "FABRIC_AUTOSAVE": "off"}
    with Notebook(tmp_path_factory.mktemp("project"), "subprocess", env=env) as notebook:
        yield notebook


def test_the_debug_log_has_phases_requests_and_timings_but_no_values(notebook, module_home):
    notebook.run("x = 'value-0815'")
    notebook.fabric("handoff subprocess --env TOKEN")
    assert notebook.value("x + __import__('os').environ['TOKEN']") == "'value-0815secret-4711'"
    log = (module_home / "logs/fabric.log").read_text()
    for expected in (
        "starting -> live",
        "stopping -> stopped",
        "kernel.start: answered after",
        "exit kernel: ",
    ):
        assert expected in log
    assert "value-0815" not in log and "secret-4711" not in log and "Traceback" not in log


def test_an_unexpected_exception_is_logged_and_later_cells_run(notebook, module_home):
    reply = notebook.finish(
        notebook.request("complete_request", {"code": "%fabric upload \0/", "cursor_pos": 17})
    )
    assert reply.reply["status"] == "error" and "Traceback" in (module_home / "logs/fabric.log").read_text()
    assert notebook.value("1 + 1") == "2"


def test_a_reply_that_is_too_large_for_the_link_still_ends_its_cell(notebook):
    outcome = notebook.finish(notebook.send("open('x' * 140_000_000)"))
    assert outcome.reply["ename"] == "OSError" and "too long" in outcome.reply["evalue"]
    assert notebook.value("1 + 1") == "2"


def test_a_widget_message_that_is_too_large_for_the_link_is_refused_by_name(notebook):
    cell = notebook.send("pass")
    notebook.finish(cell)
    client = notebook.client
    content = {"comm_id": "upload", "data": {}}
    client.session.send(client.shell_channel.socket, "comm_msg", content, buffers=[bytes(270 << 20)])
    notebook.await_text(cell, "at most 256 MiB")
