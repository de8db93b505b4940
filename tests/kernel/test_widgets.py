"""Widgets stay on the page, and agree with Python, while sandboxes and pages come and go."""

import importlib.util

import pytest

from tests.support.lifecycle import gate
from tests.support.needs import missing
from tests.support.notebook import WAIT, Notebook


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, module_home):
    with Notebook(tmp_path_factory.mktemp("project"), "subprocess") as notebook:
        yield notebook


@pytest.fixture(autouse=True)
def fabric_home(module_home):
    """Other kernels and commands must find the shared kernel's sandboxes."""
    return module_home


def models(outcome, name):
    opened = outcome.of("comm_open")
    return [each["comm_id"] for each in opened if each["data"]["state"]["_model_name"] == name]


def tell(notebook, model, **data):
    return notebook.finish(notebook.request("comm_msg", {"comm_id": model, "data": data}), None)


def states_for_a_new_page(notebook):
    opening = {"comm_id": "control", "target_name": "jupyter.widget.control", "data": {}}
    notebook.finish(notebook.request("comm_open", opening), None)
    (answer,) = (
        each for each in tell(notebook, "control", method="request_states").messages if each["buffers"]
    )
    notebook.finish(notebook.request("comm_close", {"comm_id": "control", "data": {}}), None)
    return answer["content"]["data"], list(map(bytes, answer["buffers"]))


def test_a_new_page_and_a_new_kernel_get_the_widgets_while_a_cell_runs(notebook, tmp_path):
    made = notebook.run(
        "import ipywidgets\nbar, picture = ipywidgets.IntProgress(), ipywidgets.Image(value=b'a')"
    )
    (bar,), (picture,) = models(made, "IntProgressModel"), models(made, "ImageModel")
    sandbox = notebook.fabric("status")["sandbox_id"]
    cell = notebook.send(
        f"bar.value = 7; picture.value = b'b'; print('set', flush=True)\n{gate(tmp_path / 'go')}"
    )
    notebook.await_text(cell, "set")
    data, buffers = states_for_a_new_page(notebook)
    assert (data["states"][bar]["model_name"], data["states"][bar]["state"]["value"]) == (
        "IntProgressModel",
        7,
    )
    assert (data["buffer_paths"], buffers) == ([[picture, "state", "value"]], [b"b"])

    with Notebook(notebook.folder, "subprocess") as other:
        attached = other.run(f"%fabric attach {sandbox} --force")
        assert models(attached, "IntProgressModel") == [bar] and models(attached, "ImageModel") == [picture]
        (tmp_path / "go").touch()
        other.run("bar.value += 1\n%fabric detach")
    assert notebook.finish(cell).error

    assert bar in notebook.finish(notebook.client.comm_info("jupyter.widget")).reply["comms"]
    for top in (50, 60):
        tell(notebook, bar, method="update", state={"max": top}, buffer_paths=[])
    attached = notebook.run(f"%fabric attach {sandbox}")
    assert not attached.of("comm_open") and not attached.of("comm_close")
    assert notebook.value("bar.value, bar.max") == "(8, 60)"
    told = [each["data"] for each in attached.of("comm_msg") if each["comm_id"] == bar]
    assert told[0]["state"]["value"] == 8


def test_a_prompt_outlives_the_kernel_that_it_was_put_to(notebook):
    sandbox = notebook.fabric("status")["sandbox_id"]
    cell = notebook.send("name = input('Name? ')")
    notebook.client.get_stdin_msg(timeout=WAIT)
    with Notebook(notebook.folder, "subprocess") as other:
        other.run(f"%fabric attach {sandbox} --force", allow_stdin=False)
        waiting = other.send("name")
        prompt = other.client.get_stdin_msg(timeout=WAIT)
        assert (prompt["content"]["prompt"], prompt["parent_header"]["msg_id"]) == ("Name? ", waiting)
        other.client.input("Ada")
        assert other.finish(waiting).value == "'Ada'"
        other.run("%fabric detach")
    assert notebook.finish(cell).error
    notebook.run(f"%fabric attach {sandbox}")
    assert notebook.value("name") == "'Ada'" and not notebook.client.stdin_channel.msg_ready()


def test_finished_bars_and_live_figures_stay_on_the_page(notebook):
    def to_canvas(kind, **content):
        return tell(notebook, canvas, method="custom", content={"type": kind, **content})

    if not importlib.util.find_spec("ipympl"):
        missing("ipympl")
    notebook.run("from tqdm.notebook import tqdm\nfor step in tqdm(range(3)): pass")
    drawn = notebook.run(
        "%matplotlib widget\nimport gc, matplotlib.pyplot as plt\ngc.collect()\n"
        "figure, axes = plt.subplots(num=4); figure.canvas.header_visible = False; plt.show()"
    )
    (canvas,) = models(drawn, "MPLCanvasModel")
    to_canvas("set_dpi_ratio", dpi_ratio=2)
    to_canvas("draw")
    to_canvas("toolbar_button", name="pan")
    notebook.run("%fabric snapshot drawn")
    for command in ("handoff --new", "restore drawn"):
        moved = notebook.run(f"%fabric {command} --json")
        assert '"not_carried": [], "notices": []' in moved.stdout
        redrawn = notebook.run("plt.plot([2, 1]); figure.canvas.draw_idle()")
        for outcome in (moved, redrawn):
            assert not (outcome.of("comm_close") or outcome.of("comm_open") or outcome.shown.strip("\n")), (
                command
            )
        assert canvas in [each["comm_id"] for each in redrawn.of("comm_msg")]
        assert any(message["buffers"] for message in to_canvas("draw").messages)
        facts = "plt.get_fignums(), len(axes.lines), figure.dpi, figure.canvas.header_visible"
        assert notebook.value(facts) == "([4], 1, 200.0, False)"

        before = notebook.value("axes.get_xlim()")
        for kind, x, buttons in (
            ("button_press", 600, 1),
            ("motion_notify", 700, 1),
            ("button_release", 700, 0),
        ):
            to_canvas(kind, x=x, y=400, button=0, buttons=buttons, modifiers=[])
        assert notebook.value("axes.get_xlim()") != before
