"""Where a disk goes with its sandbox, a cell is told of what it wrote outside the project."""

import os
import tempfile
from pathlib import Path

from fabric_kernel.agent.files.outside_writes import OutsideWrites


def test_each_write_that_will_vanish_is_named_once(tmp_path, monkeypatch, capsys):
    home, project = tmp_path / "home", tmp_path / "work" / "project"
    for folder in (home / ".config", home / "old", project):
        folder.mkdir(parents=True)
    (home / "old/input.csv").touch()
    os.utime(home / "old/input.csv", (1e9, 1e9))
    monkeypatch.setenv("HOME", str(home))
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.chdir(project)
    writes = OutsideWrites(str(project))

    def told(code, *paths, **variables):
        writes.expect(code, variables)
        for path in paths:
            Path(path).expanduser().parent.mkdir(parents=True, exist_ok=True)
            Path(path).expanduser().write_text("x")
        writes.tell()
        return capsys.readouterr().err

    assert not told("a / b; read('~/old/input.csv', '/dev/null', 'https://a.example/b')", "in.csv", "~/.lock")
    assert not told("fit()", "~/.fabric-lease")
    assert "work/beside.csv" in told("save(name)", "../beside.csv")
    assert "~/old/fit.bin" in told("save('~/old/fit.bin')", "~/old/fit.bin")
    assert not told("save('~/old/fit.bin')", "~/old/fit.bin")
    assert "~/.config/run.json" in told("!echo 1 > ~/.config/run.json", "~/.config/run.json")
    assert not told("fit()", "~/.cache/hub/weights", "~/.tool/cache/a", f"{tmp_path}/scratch/tmp1x/part")
    assert "home/.tool/runs" in told("fit()", "~/.tool/runs/1.db")
    assert not told("fit()", "~/.tool/runs/2.db")
    assert "home/old/next.bin" in told("save(name)", "~/old/next.bin")
    assert "scratch/board" in told("fit()", f"{tmp_path}/scratch/board/run/events")
    folder = f"{tmp_path}/scratch/tmp2y"
    assert folder in told("save(folder)", f"{folder}/model.bin", folder=Path(folder))
    with tempfile.NamedTemporaryFile(dir="/tmp") as file:
        assert not told("library(folder='/tmp')", file.name)
        assert file.name in told(f"save(Path('/tmp') / {os.path.basename(file.name)!r})", file.name)


def test_fabrics_cache_above_the_project_is_not_a_cells_write(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (workspace := tmp_path / "fabric/projects/name/project").mkdir(parents=True)
    writes = OutsideWrites(str(workspace), (str(tmp_path / "fabric"),))
    (tmp_path / "fabric/chunks").mkdir()
    (workspace.parent / "model.bin").touch()
    writes.tell()
    said = capsys.readouterr().err
    assert "model.bin" in said and "chunks" not in said
