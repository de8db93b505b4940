"""`start`, `forward`, listings, and the output that a timeout's error carries."""

import asyncio
import json
import urllib.error
import urllib.request

import pytest

from fabric_kernel import AsyncSandbox, Sandbox
from fabric_kernel.errors import SandboxTimeoutError, UsageError
from tests.support.needs import need_program
from tests.support.notebook import until


@pytest.fixture(autouse=True)
def fabric_home(module_home):
    return module_home


@pytest.fixture(scope="module")
def sandbox(module_home):
    need_program("bwrap")
    with Sandbox.create("local") as sandbox:
        yield sandbox


def test_a_command_is_read_as_it_goes_and_a_wait_that_times_out_leaves_it_running(sandbox):
    handle = sandbox.start("echo one; until [ -e go ]; do sleep .02; done; echo two >&2; exit 3")
    assert until(handle.read) == "one\n"
    with pytest.raises(SandboxTimeoutError) as raised:
        handle.wait(timeout=0.05)
    assert (raised.value.stdout, handle.status, handle.read()) == ("one\n", "running", "")
    sandbox.write_file("go", "")
    done = handle.wait()
    assert (done.exit_code, done.stdout, done.stderr, handle.status) == (3, "one\n", "two\n", "failed")
    assert handle.read() == "two\n"


def test_cancel_kills_a_command_and_interrupts_code(sandbox):
    command = sandbox.start("sleep 600 & echo $!; wait")
    code = sandbox.start(
        code="import time\ntry: print('up', flush=True); time.sleep(600)\nfinally: saved = 7"
    )
    until(lambda: command.stdout and code.stdout)
    command.cancel()
    code.cancel()
    assert (command.status, code.status) == ("cancelled", "cancelled")
    assert (code.wait().exit_code, code.wait().stdout) == (130, "up\n")
    until(lambda: sandbox.exec(f"grep -c sleep /proc/{command.stdout.strip()}/cmdline").exit_code)
    sandbox.start(code="saved += 1")
    assert sandbox.run_code("saved").text == "8"


def test_a_timeout_carries_the_output_so_far(sandbox):
    with pytest.raises(SandboxTimeoutError) as raised:
        sandbox.exec("echo out; echo err >&2; sleep 600", timeout=1)
    assert (raised.value.stdout, raised.value.stderr) == ("out\n", "err\n")
    with pytest.raises(SandboxTimeoutError) as raised:
        sandbox.run_code("import time; print('epoch 1'); display(5); time.sleep(600)", timeout=1)
    assert (raised.value.stdout, raised.value.results[0].text) == ("epoch 1\n", "5")


@pytest.mark.parametrize("arguments", [{}, {"command": "ls", "code": "1"}, {"code": "1", "cwd": "."}])
def test_start_takes_a_command_or_code(sandbox, arguments):
    with pytest.raises(UsageError, match="command"):
        sandbox.start(**arguments)


def test_a_forward_reaches_a_server_until_it_is_stopped(sandbox):
    sandbox.write_file("page.txt", "from inside")
    server = sandbox.start("python -u -m http.server 0 --bind 127.0.0.1")
    port = int(until(lambda: server.stdout.split()[5:6])[0])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with sandbox.forward(port) as forward, opener.open(f"{forward.url}/page.txt") as page:
        assert page.read() == b"from inside"
    with pytest.raises(urllib.error.URLError):
        opener.open(f"{forward.url}/page.txt")
    server.cancel()


def test_stop_ends_what_was_started():
    async def use():
        async with AsyncSandbox.create("subprocess") as sandbox:
            handle = await sandbox.start("sleep 600")
        return handle.status

    assert asyncio.run(use()) == "cancelled"


def test_a_listing_is_of_names_that_also_have_sizes_and_dates(sandbox):
    sandbox.exec("mkdir -p listed/sub; cd listed; printf abc >a; touch -d @1000000000 a; ln -s nowhere b")
    a, b, sub = listed = sandbox.list_files("listed")
    assert listed == ["a", "b", "sub"] and json.dumps(listed) == '["a", "b", "sub"]'
    assert (a.name, a.size, a.modified.isoformat()) == ("a", 3, "2001-09-09T01:46:40+00:00")
    assert (a.is_dir, b.is_dir, sub.is_dir, sub.size) == (False, False, True, 0)
