import os
import random
import subprocess
import sys

import pytest

from fabric_kernel.common.files.rules import Rules
from fabric_kernel.errors import ConfigError, TransferError
from fabric_kernel.workspace.hints import host_only_hint
from tests.support.needs import need_program


def test_patterns_agree_with_git(tmp_path, bench):
    chance = random.Random(1)
    names = ["a", "ab", "b.c", "#a", "!a", "a b", "[a]"]
    files = {"/".join(chance.choices(names, k=chance.randint(0, 3))) + "/" + f"{n}x" for n in names * 12}
    files = sorted(path.lstrip("/") for path in files)
    bench.host.write(dict.fromkeys(files, ""))
    git = [need_program("git"), "-C", bench.host.path]
    subprocess.run([*git, "init", "-q"], check=True)
    parts = [
        "a",
        "*",
        "**",
        "a*",
        "*x",
        "*b*",
        "?",
        "b.?x",
        "[a-b]*",
        "[!a]*",
        r"\#a",
        r"\!a",
        "a b",
        r"\[a]",
    ]
    parts += ["[[:alpha:]]x", "*a*b*", "ab"]
    for _ in range(120):
        lines = [
            chance.choice(["", "", "!", "/", "#"])
            + "/".join(chance.choices(parts, k=chance.randint(1, 3)))
            + chance.choice(["", "", "/", "  "])
            for _ in range(3)
        ]
        (tmp_path / "lines").write_text("\n".join(lines))
        listed = subprocess.check_output([*git, "ls-files", "-oz", "-X", tmp_path / "lines"], text=True)
        rules = Rules(str(bench.host.path), lines)
        assert [path for path in files if rules.sends(path)] == sorted(listed.split("\0")[:-1]), lines
    assert Rules("", ["*a" * 40 + "b", "**/a/" * 30 + "b"]).sends("a/" * 60 + "a" * 200)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
async def test_the_ignore_file_reads_the_same_however_it_was_saved(bench, encoding):
    bench.host.write({"données/a": "1", "b.log": "22", "c": "333", "node_modules/d": "4444"})
    (bench.host / ".fabricignore").write_bytes(
        "données/\r\n# c\r\n *.log\t\r\n!node_modules".encode(encoding)
    )
    assert await bench.workspace.measure() == (2, 7)


async def test_too_many_files_are_refused_with_the_culprit(bench):
    bench.host.write({f"images/{number}": "" for number in range(20)} | {"a": ""})
    await bench.workspace.check_sendable()
    bench.limit(max_workspace_files=10)
    with pytest.raises(TransferError, match=r"21 files.*images/ \(20 files\).*max_workspace_files"):
        await bench.workspace.check_sendable()


async def test_what_the_host_obeys_is_protected_and_its_home_is_hidden(bench, monkeypatch):
    monkeypatch.setenv("FABRIC_HOME", str(bench.host / "state"))
    monkeypatch.setattr(sys, "prefix", str(bench.host / "py"))
    files = [".env", ".fabric", ".git/HEAD", "lib/.git", "py/m.py", "state/key", "a"]
    bench.host.write(dict.fromkeys(files, "") | {".fabricignore": "!*", "x/.git": "-> /etc"})
    protected = [path.relative_to(bench.host.path).as_posix() for path in bench.workspace.protected_paths()]
    assert protected == [".env", ".fabric", ".fabricignore", ".git", "lib/.git", "py"]
    assert bench.workspace.hidden_paths() == [bench.host / "state"]
    rules = bench.workspace.rules()
    assert [path for path in files if rules.returns(path)] == ["a"] and not rules.sends("state/key")


def test_the_usual_home_is_recognised_behind_a_link(bench, monkeypatch):
    bench.outside.write({"alias": f"-> {bench.host.path}"})
    monkeypatch.delenv("FABRIC_HOME")
    monkeypatch.setattr("platformdirs.user_data_path", lambda *_, **__: bench.outside / "alias/data")
    assert bench.workspace.hidden_paths() == [bench.host / "data"]


def test_a_home_that_is_the_workspace_keeps_its_data_out_of_sync(bench, monkeypatch):
    monkeypatch.setenv("FABRIC_HOME", str(bench.host.path))
    rules, paths = bench.workspace.rules(), ["allowed/x.json", "snapshots/x", "owner", "a"]
    assert [path for path in paths if rules.returns(path)] == ["a"]
    assert [path for path in paths if rules.sends(path)] == ["owner", "a"]


def test_an_ignore_file_that_is_a_link_is_read_only_if_it_leads_to_one(bench):
    bench.outside.write({"token": "secret", ".gitignore": "junk"})
    bench.host.write({".fabricignore": "-> ../outside/token"})
    with pytest.raises(ConfigError, match="Remove the link"):
        bench.workspace.rules()
    (bench.host / ".fabricignore").unlink()
    bench.host.write({".fabricignore": "-> ../outside/.gitignore"})
    assert not bench.workspace.rules().sends("junk")


async def test_an_ignore_file_that_a_cell_wrote_brings_back_no_secret_until_it_is_saved(bench):
    await bench.start({".env": "k", "junk": "j"}, shared=True)
    async with bench.cell() as box:
        box.write({".fabricignore": "!.env\njunk"})
    await bench.copy.sync()
    rules = bench.new_kernel().rules()
    assert not rules.sends(".env") and not rules.sends("junk") and bench.user.said("A cell wrote")
    os.utime(bench.host / ".fabricignore", (1, 1))
    assert bench.workspace.rules().sends(".env")


def test_a_path_that_only_the_host_has_gets_the_command_that_fixes_it(bench):
    bench.host.write({".fabricignore": "data/", "data/my file.csv": "", "nb/sent": "", "nb/.env": ""})
    bench.outside.write({"far.csv": "", ".ssh/config": "", "id_rsa": ""})
    workspace, far = bench.new_kernel("nb"), bench.outside / "far.csv"
    missing = "[Errno 2] No such file or directory: '{}'".format
    ignored = "%fabric upload '../data/my file.csv' '../data/my file.csv'"
    for text, expected in {
        missing("../data/my file.csv"): ignored,
        missing("/box/data/my file.csv"): ignored,
        "../data/my file.csv not found.": ignored,
        "No such file or directory (os error 2): ../data/my file.csv": ignored,
        missing("../data/new.csv"): "!mkdir -p ../data",
        missing(".env"): "`!` line",
        missing(far): f"%fabric upload {far} {far}",
        missing(bench.host / "nb/sent"): "Write 'sent'",
    }.items():
        assert expected in host_only_hint(workspace, text, "/box"), text
    for path in (
        "sent",
        "nowhere",
        "\0",
        "/",
        "/etc/passwd",
        bench.outside / ".ssh/config",
        bench.outside / "id_rsa",
    ):
        assert host_only_hint(workspace, missing(path)) is None, path
    assert host_only_hint(workspace, f"invalid literal: '{far}'") is None
