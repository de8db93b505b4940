import subprocess
import sys
import urllib.request

import pytest

from tests.support.wheelhouse import make_wheel


def test_a_package_is_installed_with_its_command_and_follows_to_linux(notebook, linux, tmp_path):
    files = {"greeter/__init__.py": "def main(): print('hello')\n"}
    wheel = make_wheel(tmp_path, "greeter", "1.0", files, about={}, scripts={"greet": "greeter:main"})
    notebook.run(f"%pip install {wheel.as_posix()}")
    assert notebook.run("import greeter; greeter.main()").stdout == "hello\n"
    assert notebook.run("!greet").stdout.strip() == "hello"
    assert notebook.run(f"%%fabric {linux}\nimport greeter; greeter.main()").stdout == "hello\n"


@pytest.mark.parametrize("platform", ["win32", "linux"])
def test_a_job_brings_its_output_and_result(notebook, linux, platform):
    target = linux if platform == "linux" else "subprocess"
    notebook.run(
        f"%%fabric {target} --background {platform} -o at\nimport sys; at = sys.platform; print('done')"
    )
    assert "done" in notebook.run(f"%fabric wait {platform}").stdout
    assert notebook.value("at") == repr(platform)


def test_a_port_is_forwarded(notebook):
    port = notebook.value(
        "import http.server as h, pathlib, threading; pathlib.Path('page').write_text('served')\n"
        "server = h.HTTPServer(('127.0.0.1', 0), h.SimpleHTTPRequestHandler)\n"
        "threading.Thread(target=server.serve_forever, daemon=True).start(); server.server_port"
    )
    with urllib.request.urlopen(notebook.fabric(f"forward {port}")["url"] + "/page") as answer:
        assert answer.read() == b"served"
    notebook.run("server.shutdown(); del server")


def test_a_snapshot_is_exported_and_imported(notebook, tmp_path):
    notebook.run("shared = 5\n%fabric snapshot mine")
    notebook.run(f"%fabric export mine {tmp_path / 'mine.fabric'}")
    notebook.run(f"del shared\n%fabric import {tmp_path / 'mine.fabric'} theirs")
    notebook.run("%fabric restore theirs --trust")
    assert notebook.value("shared") == "5"


def test_a_cluster_is_refused_with_the_way_on(notebook):
    assert "Hand off to Linux" in notebook.error("%fabric cluster subprocess --workers 1")


def test_the_command_line_creates_uses_and_stops_a_sandbox(folder):
    def fabric(*words, typed=""):
        command = [sys.executable, "-P", "-m", "fabric_kernel", *words]
        return subprocess.run(command, cwd=folder, input=typed, stdout=-1, text=True, check=True).stdout

    sandbox = fabric("create", "subprocess").strip()
    assert fabric("run", "--id", sandbox, typed="print(6 * 7)") == "42\n"
    assert fabric("exec", "--id", sandbox, "echo %OS%").strip() == "Windows_NT"
    assert sandbox in fabric("list")
    fabric("stop", sandbox)
    fabric("gc")
    assert sandbox not in fabric("list")
