import os

import pytest

BYTES = b"a,b\r\n\x1a\n\x00"


@pytest.fixture(scope="module")
def far(notebook, linux):
    """The notebook, after a handoff to Linux. The last test brings it back."""
    (notebook.folder / "data").mkdir()
    (notebook.folder / "data" / "in.csv").write_bytes(BYTES)
    (notebook.folder / "helper.py").write_bytes(b"def twice(x):\r\n    return 2 * x\r\n")
    notebook.run(
        "import os, sys, time; from pathlib import Path, PureWindowsPath; from helper import twice\n"
        "relative = Path('data', 'in.csv'); paths = {'in': relative.resolve()}; text = str(paths['in'])\n"
        "pure = PureWindowsPath('C:/x')"
    )
    notebook.run(f"%fabric handoff {linux} --strict")
    return notebook


def test_paths_and_files_reach_linux(far):
    assert far.value("sys.platform, relative, twice(2)") == "('linux', PosixPath('data/in.csv'), 4)"
    assert far.value("{p.read_bytes() for p in (relative, paths['in'], Path(text))}") == repr({BYTES})
    assert far.value("pure") == "PureWindowsPath('C:/x')"


def test_an_interrupt_reaches_linux(far):
    request = far.send("print('waiting', flush=True); time.sleep(600)")
    far.await_text(request, "waiting")
    far.manager.interrupt_kernel()
    assert far.finish(request).reply["ename"] == "KeyboardInterrupt"


def test_edits_cross_both_ways(far):
    (far.folder / "note.txt").write_text("from windows")
    assert far.value("Path('note.txt').read_text()") == "'from windows'"
    far.run("Path('note.txt').write_text('from linux'); Path('run~1.txt').write_text('legal')")
    far.run("%fabric sync")
    assert [(far.folder / name).read_text() for name in ("note.txt", "run~1.txt")] == ["from linux", "legal"]


def test_a_file_that_is_open_on_windows_comes_home_once_it_is_closed(far):
    far.run("Path('table.csv').write_text('old')\n%fabric sync")
    with (far.folder / "table.csv").open() as held:  # As Excel holds it.
        said = far.run("Path('table.csv').write_text('newer')\n%fabric sync")
        assert "table.csv" in said.shown + said.stderr
        assert held.read() == "old"
    far.run("%fabric sync")
    assert {path.name: path.read_text() for path in far.folder.glob("table*")} == {"table.csv": "newer"}


def test_names_that_differ_only_in_case_overwrite_nothing(far):
    far.run("Path('Case.txt').write_text('upper'); Path('Sub').mkdir(); Path('Sub/a').write_text('upper')")
    far.run("%fabric sync")
    said = far.run(
        "for name in 'case.txt', 'sub/a', 'Both', 'both':\n"
        "    Path(name).parent.mkdir(exist_ok=True); Path(name).write_text(name)\n"
        "%fabric sync"
    )
    assert "case.txt" in said.shown + said.stderr
    there = "[Path(name).read_text() for name in ('Case.txt', 'case.txt', 'Sub/a', 'sub/a', 'Both', 'both')]"
    assert far.value(there) == repr(["upper", "case.txt", "upper", "sub/a", "Both", "both"])
    assert [path.name for path in far.folder.glob("case*")] == ["Case.txt"]
    (both,) = far.folder.glob("both*")
    assert both.read_text() == both.name
    far.run("os.remove('case.txt'); os.remove('sub/a'); os.rmdir('sub')\n%fabric sync")
    assert [(far.folder / name).read_text() for name in ("Case.txt", "Sub/a")] == ["upper", "upper"]


def test_a_change_of_case_crosses_both_ways(far):
    far.run("Path('one.txt').write_text('1'); Path('two.txt').write_text('2')\n%fabric sync")
    # Wine ignores a rename that changes only the case.
    (far.folder / "one.txt").rename(far.folder / "step").rename(far.folder / "ONE.txt")
    far.run("os.rename('two.txt', 'TWO.txt')\n%fabric sync")
    assert far.value("sorted(map(str, Path().glob('[oOtT]??.txt')))") == "['ONE.txt', 'TWO.txt']"
    assert {path.name: path.read_text() for path in far.folder.glob("[ot]??.txt")} == {
        "ONE.txt": "1",
        "TWO.txt": "2",
    }


def test_a_change_of_a_folders_case_crosses_both_ways(far):
    far.run("for name in 'here', 'there': os.mkdir(name); Path(name, 'f').write_text(name)\n%fabric sync")
    (far.folder / "here").rename(far.folder / "step").rename(far.folder / "HERE")
    far.run("os.rename('there', 'THERE')\n%fabric sync")
    wanted = {"HERE/f": "here", "THERE/f": "there"}
    assert far.value("{str(path): path.read_text() for path in sorted(Path().glob('*/f'))}") == repr(wanted)
    assert {f"{path.parent.name}/f": path.read_text() for path in far.folder.glob("*/f")} == wanted


def test_names_that_windows_forbids_stay_on_linux_with_a_notice(far):
    before = os.listdir(far.folder)
    said = far.run("for name in 'a:b', 'aux.txt', 'q?': Path(name).write_text('x')\n%fabric sync")
    assert all(name in said.shown + said.stderr for name in ("a:b", "aux.txt", "q?"))
    assert os.listdir(far.folder) == before


def test_paths_and_files_come_back(far):
    far.run("made = {'out': Path('out/result.bin').resolve()}; made['out'].parent.mkdir()")
    far.run("made['out'].write_bytes(relative.read_bytes())")
    far.run("%fabric handoff subprocess --trust --strict")
    assert far.value("sys.platform, relative, twice(2)") == "('win32', WindowsPath('data/in.csv'), 4)"
    assert far.value("text == str(paths['in']) == os.path.abspath(relative)") == "True"
    assert far.value("str(made['out'])") == repr(str(far.folder / "out" / "result.bin"))
    assert (far.folder / "out" / "result.bin").read_bytes() == BYTES
