from fabric_kernel.snapshots import Store
from tests.support.notebook import until


def test_a_restore_brings_back_variables_and_files(notebook):
    notebook.run(
        "from pathlib import Path; path = Path('a.bin'); path.write_bytes(b'1\\r\\n\\x1a\\n'); n = 1"
    )
    notebook.run("%fabric snapshot first")
    notebook.run("path.write_text('changed'); Path('later.txt').touch(); n = 2; del path")
    notebook.run("%fabric restore first")
    assert notebook.value("n, path") == "(1, WindowsPath('a.bin'))"
    assert (notebook.folder / "a.bin").read_bytes() == b"1\r\n\x1a\n"
    assert not (notebook.folder / "later.txt").exists()


def test_a_restore_undoes_a_change_of_case(notebook):
    notebook.run("import os, pathlib; pathlib.Path('Name.txt').write_text('mine')")
    notebook.run("%fabric snapshot upper")
    notebook.run("os.rename('Name.txt', 'step'); os.rename('step', 'name.txt')")  # Wine needs two steps.
    assert [path.name for path in notebook.folder.glob("name*")] == ["name.txt"]
    notebook.run("%fabric restore upper")
    assert {path.name: path.read_text() for path in notebook.folder.glob("name*")} == {"Name.txt": "mine"}


def test_undo_takes_back_the_last_cell(notebook):
    notebook.run("rows = [1, 2, 3]")
    saved = notebook.run("rows.append(4)").reply["execution_count"]
    until(lambda: saved in {each.note["cell"] for each in Store().autosaves(str(notebook.folder))})
    notebook.run("rows.clear()")
    notebook.run("%fabric undo")
    assert notebook.value("rows") == "[1, 2, 3, 4]"


def test_a_crash_loses_no_saved_variable(notebook):
    saved = notebook.run("work = 'hours'").reply["execution_count"]
    until(lambda: saved in {each.note["cell"] for each in Store().autosaves(str(notebook.folder))})
    assert "exited with code 3" in notebook.error("import os; os._exit(3)")
    assert notebook.value("work") == "'hours'"


def test_open_files_and_maps_are_restored(notebook):
    notebook.run(
        "import mmap, pathlib, sqlite3, tempfile\n"
        "pathlib.Path('lines.txt').write_text('a\\nb\\n'); lines = open('lines.txt'); lines.readline()\n"
        "scratch = tempfile.TemporaryFile(); scratch.write(b'kept'); scratch.flush()\n"
        "memory = mmap.mmap(-1, 4); memory.write(b'abcd')\n"
        "pathlib.Path('map.bin').write_bytes(b'....'); backing = open('map.bin', 'r+b')\n"
        "mapped = mmap.mmap(backing.fileno(), 4); backing.close()\n"
        "db = sqlite3.connect('rows.db'); db.executescript('create table t(x); insert into t values (5)')"
    )
    notebook.run("%fabric snapshot open")
    notebook.run("for each in lines, scratch, memory, mapped, db: each.close()")
    notebook.run("%fabric restore open")
    found = "lines.read(), scratch.seek(0) or scratch.read(), memory[:], *db.execute('select x from t')"
    assert notebook.value(found) == repr(("b\n", b"kept", b"abcd", (5,)))
    notebook.run("mapped[:] = b'file'; mapped.close()")
    assert (notebook.folder / "map.bin").read_bytes() == b"file"
