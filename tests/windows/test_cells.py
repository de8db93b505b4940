import pytest

from tests.support.notebook import WAIT, until


def test_the_first_cell_runs_in_a_process_of_its_own(notebook):
    first = notebook.run("import os, sys; print('grüß 你'); sys.platform")
    assert (first.stdout, first.value) == ("grüß 你\n", "'win32'")
    assert int(notebook.value("os.getpid()")) != notebook.process.pid
    assert notebook.value("os.getcwd()") == repr(str(notebook.folder))
    assert "subprocess" in notebook.run("%fabric status").shown


def test_shell_commands_go_to_cmd(notebook):
    assert notebook.run("!echo %OS%").stdout.strip() == "Windows_NT"
    assert notebook.run("%fabric exec echo %OS%").stdout.strip() == "Windows_NT"


def test_a_variable_never_becomes_a_command(notebook):
    notebook.run("name = 'a & mkdir b'; quoted = '\" & mkdir c'")
    notebook.run('%fabric exec mkdir {name} "in {name}"')
    assert "can't be given 'quoted'" in notebook.error("%fabric exec echo {quoted}")
    assert {path.name for path in notebook.folder.iterdir()} == {"a & mkdir b", "in a & mkdir b"}


def test_a_path_may_end_in_a_backslash(notebook, folder):
    (folder / "given.txt").write_text("given")
    notebook.run(f'%fabric upload "{folder}\\" copy')
    assert [path.read_text() for path in notebook.folder.glob("copy/**/given.txt")] == ["given"]


@pytest.mark.parametrize("wait", ["time.sleep(600)", "while True: pass"])
def test_an_interrupt_stops_a_cell_and_keeps_the_variables(notebook, wait):
    request = notebook.send(f"import time; kept = 7; print('waiting', flush=True)\n{wait}")
    notebook.await_text(request, "waiting")
    notebook.manager.interrupt_kernel()
    assert notebook.finish(request).reply["ename"] == "KeyboardInterrupt"
    assert notebook.value("kept") == "7"


@pytest.mark.parametrize("way", ["!", "%fabric exec "])
def test_an_interrupt_stops_a_shell_command(notebook, folder, way):
    began = folder / "began"
    program = f"import time; open('{began.as_posix()}', 'w'); time.sleep(600)"
    request = notebook.send(f'{way}python -c "{program}"')
    until(began.exists)
    notebook.manager.interrupt_kernel()
    notebook.finish(request)
    assert notebook.value("6 * 7") == "42"


def test_input_is_answered(notebook):
    request = notebook.send("input('name? ')", allow_stdin=True)
    assert notebook.client.get_stdin_msg(timeout=WAIT)["content"]["prompt"] == "name? "
    notebook.client.input("Ada")
    assert notebook.finish(request).value == "'Ada'"
