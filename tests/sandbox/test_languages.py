"""Each language through its real toolchain."""

import os
import shutil
import subprocess

import pytest

from fabric_kernel.errors import UsageError
from fabric_kernel.sandbox.languages import MAX_SOURCE_BYTES, script_for
from tests.support.needs import CACHE, missing

TEXT = "$HOME `é` %s"


def run(language, code, folder, path):
    env = {**os.environ, "PATH": path, "TMPDIR": str(folder), "GOTOOLCHAIN": "local", "GOPROXY": "off"}
    env["GOCACHE"] = str(CACHE / "go-build")
    argv = script_for(language, code)
    return subprocess.run(argv, cwd=folder, env=env, input=TEXT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("Python", "print(input()); exit(3)"),
        ("sh", f"echo '{TEXT}'; exit 3"),
        ("bash", 'read -r line; [[ $line ]] && echo "$line"; exit 3'),
        ("js", "console.log(require('fs').readFileSync(0, 'utf8')); process.exitCode = 3"),
        ("js", f"import os from 'os'; console.log(await '{TEXT}'); require('process').exit(3)"),
        ("ts", f"const text: string = '{TEXT}'; console.log(text); process.exit(3 as number)"),
        ("go", f'// bare\nimport (\n"fmt"\n)\nimport "os"\nfmt.Println("{TEXT}")\nos.Exit(3)'),
        ("go", f'package main\nimport ("fmt"; "os")\nfunc main() {{ fmt.Println("{TEXT}"); os.Exit(3) }}'),
        ("rust", f'println!("{TEXT}"); std::process::exit(3); // bare'),
    ],
)
def test_code_runs_as_written_and_leaves_no_file(language, code, folder):
    done = run(language, code, folder, f"{CACHE}/toolchains/bin:{os.environ['PATH']}")
    if done.returncode == 127 and language == "rust":
        pytest.skip(done.stderr)
    if done.returncode == 127:
        missing(language)
    assert (done.stdout, done.stderr, done.returncode) == (f"{TEXT}\n", "", 3)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(("language", "named"), [("python", "python3"), ("bash", "bash"), ("js", "node")])
def test_a_missing_toolchain_is_named_in_one_line(language, named, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    (folder / "sh").symlink_to(shutil.which("sh"))
    done = run(language, "1", folder, str(folder))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (127, "", 1)
    assert done.stderr.startswith("This sandbox has no ") and named in done.stderr


def test_what_cannot_run_is_refused():
    for language, code, said in [
        ("javascrip", "", "Did you mean 'javascript'"),
        ("cobol", "", "Use one of python, sh, bash"),
        ("sh", "\0", "NUL"),
        ("sh", "é" * MAX_SOURCE_BYTES, "at most"),
    ]:
        with pytest.raises(UsageError, match=said):
            script_for(language, code)
