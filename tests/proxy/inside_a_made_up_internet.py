"""Real kernels and clients against `tests.support.internet`. `test_end_to_end.py` runs this file there."""

import contextlib
import functools
import http.server
import os
import re
import socket
import subprocess
import sys
import threading

import pytest

from fabric_kernel import Sandbox
from fabric_kernel.errors import SandboxError, UsageError
from tests.support.engines import KERNEL_IMAGE, point_at, private_podman
from tests.support.internet import PRIVATE_SERVER, SERVER, THIS_COMPUTER, offline_server
from tests.support.notebook import Notebook, until
from tests.support.proxy import Proxy

assert os.environ.get("MADE_UP_INTERNET"), "run test_end_to_end.py"

VALUE = "made-up-7c1e/94b2+d05a-3f68e1b7c2d9a4"
SEEN = VALUE[::-1]
"""What the server answers when it got the value."""
HELPERS = """
import os, urllib.request
key = os.environ.get('API_KEY', '')
auth = {'Authorization': key}
def get(url):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, headers=auth), timeout=60).read().decode()
    except OSError as error:
        return f'{error}'
"""


def printed(notebook, expression):
    return notebook.run(f"print({expression}, end='')").stdout


def get(notebook, url):
    return printed(notebook, f"get({url!r})")


@contextlib.contextmanager
def started(folder, target, **env):
    with Notebook(folder, target, env=env) as notebook:
        notebook.run(HELPERS)
        yield notebook


@pytest.fixture(scope="module")
def home_service(tmp_path_factory):
    """The port of a server on every address of this computer."""
    (folder := tmp_path_factory.mktemp("served")).joinpath("index.html").write_text("at home")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def with_secret(tmp_path_factory, module_home):
    (folder := tmp_path_factory.mktemp("project")).joinpath(".env").write_text(f"API_KEY={VALUE}\n")
    with started(folder, "bubblewrap --secret API_KEY@api.test", FABRIC_LOG="debug") as notebook:
        yield notebook


URL = "https://api.test/seen"
FOR_NODE = f"'{URL}', {{headers: {{authorization: process.env.API_KEY}}}}"
NODE_HTTPS = f"require('https').get({FOR_NODE}, answer => answer.pipe(process.stdout))"
NODE_FETCH = f"fetch({FOR_NODE}).then(answer => answer.text()).then(console.log)"
CLIENTS = {
    "urllib": f"print(get('{URL}'))",
    "requests": f"import requests; print(requests.get('{URL}', headers=auth).text)",
    "requests, Basic": f"import requests; print(requests.post('{URL}', auth=('ada', key), data='x').text)",
    "httpx": f"import httpx; print(httpx.get('{URL}', headers=auth).text)",
    "aiohttp": f"""import aiohttp
async with aiohttp.ClientSession() as session, session.get('{URL}', headers=auth) as answer:
    print(await answer.text())
del session, answer""",
    "curl": f"!curl -sS -u ada:$API_KEY {URL}",
    "git": "!git ls-remote https://ada:$API_KEY@api.test/repository",
    "node": f"import subprocess; print(subprocess.check_output(['node', '-e', {NODE_HTTPS!r}]))",
    "node, fetch": f"import subprocess; print(subprocess.check_output(['node', '-e', {NODE_FETCH!r}]))",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_each_client_sends_the_value(with_secret, client):
    assert SEEN in with_secret.run(CLIENTS[client]).stdout


def test_another_host_gets_the_placeholder_also_by_redirect(with_secret):
    placeholder = printed(with_secret, "key")
    assert placeholder != VALUE
    for url in ("https://other.test/seen", "http://other.test/seen"):
        assert get(with_secret, url) == placeholder[::-1]
        assert get(with_secret, f"https://api.test/redirect?to={url}") == placeholder[::-1]
    assert "not sent unencrypted" in get(with_secret, "http://api.test/seen")


def test_only_a_host_with_a_secret_is_decrypted(with_secret):
    trusting_the_real_one = f"!curl -sS --cacert {os.environ['SSL_CERT_FILE']} -w ok%{{{{http_code}}}}"
    assert "ok200" in with_secret.run(f"{trusting_the_real_one} https://other.test/seen").stdout
    assert "certificate" in with_secret.run(f"{trusting_the_real_one} {URL}").stdout


def test_an_echo_has_the_placeholder(with_secret):
    placeholder = printed(with_secret, "key")
    assert get(with_secret, "https://api.test/echo") == placeholder
    assert get(with_secret, "https://api.test/echo?gzip") == placeholder
    shown = with_secret.run("!curl -sSi -H Authorization:$API_KEY https://api.test/echo | cat").stdout
    assert f"X-Echo: {placeholder}" in shown


def test_events_arrive_as_they_come_and_websockets_pass(with_secret):
    outcome = with_secret.run("""import aiohttp
with urllib.request.urlopen('https://api.test/events', timeout=60) as events:
    first = events.readline().decode().strip()
    print(first, get('https://api.test/confirm'), events.read().split()[1].decode())
async with aiohttp.ClientSession() as session:
    for host in ('api.test', 'other.test'):
        async with session.ws_connect(f'wss://{host}/socket', headers=auth) as talk:
            await talk.send_str('hello')
            print(await talk.receive_str())
del events, session, talk""")
    key = printed(with_secret, "key")
    assert outcome.stdout.splitlines() == [
        "data: first  second",
        f"{key} {SEEN} hello",
        f"{key} {key[::-1]} hello",
    ]


def test_a_crowd_of_requests_waits_its_turn(with_secret):
    crowd = "__import__('concurrent.futures').futures.ThreadPoolExecutor(60)"
    lengths = printed(with_secret, f"[*map(len, {crowd}.map(get, ['http://other.test/seen'] * 120))]")
    assert lengths == str([len(VALUE)] * 120)


def test_the_value_is_in_no_process_file_snapshot_or_log(with_secret, module_home):
    with_secret.run("echoed = get('https://api.test/echo')\n%fabric snapshot taken")
    everything = "cat .env /proc/[0-9]*/environ /proc/[0-9]*/cmdline; "
    everything += "find /tmp $(dirname $SSL_CERT_FILE)/.. -type f -size -999k | xargs cat"
    seen = with_secret.run(
        f"import subprocess; print(subprocess.run({everything!r}, shell=True, capture_output=True).stdout)"
    )
    assert printed(with_secret, "key") in seen.stdout
    assert VALUE not in seen.stdout
    assert not re.search(r"BEGIN PRIVATE KEY-----\\n", seen.stdout)
    # An autosave may remove its files meanwhile.
    found = subprocess.run(["grep", "-rlsF", VALUE, module_home], capture_output=True, text=True)
    assert found.stdout == ""
    assert with_secret.fabric("status")["needs_host"]


def test_clients_work_after_a_handoff(with_secret, host):
    with_secret.run("""import aiohttp, requests, httpx
waiting = aiohttp.ClientSession(headers=auth, cookies={"a": "b"}, connector=aiohttp.TCPConnector(limit=7))
one = requests.Session(); one.headers.update(auth)
two = httpx.Client(headers=auth)
three = urllib.request.build_opener(); three.addheaders = [*auth.items()]""")
    each = f"one.get('{URL}').text, two.get('{URL}').text, await (await waiting.get('{URL}')).text()"
    each += ", waiting.connector.limit, len(waiting.cookie_jar)"
    assert printed(with_secret, each) == f"{SEEN} {SEEN} {SEEN} 7 1"
    for move in (host.words, "subprocess --trust"):
        assert with_secret.fabric(f"handoff {move}")["not_carried"] == []
        assert printed(with_secret, each) == f"{SEEN} {SEEN} {SEEN} 7 1"
        # It knows the proxy's port, which the last sandbox on this loopback must give up first.
        until(lambda: SEEN in with_secret.attempt(f"print(three.open('{URL}').read())").stdout, 60)


def test_exit_handlers_have_the_proxy(folder):
    with started(folder, "local --network false --secret API_KEY@api.test", API_KEY=VALUE) as notebook:
        notebook.run(
            f"import atexit, pathlib; atexit.register(lambda: pathlib.Path('last').write_text(get('{URL}')))"
        )
    assert until(lambda: (folder / "last").exists() and (folder / "last").read_text()) == SEEN


def test_a_list_allows_only_its_hosts_and_follows_the_code(folder, home_service, host):
    target = f"local --network api.test,*.wild.test,localhost:{home_service}"
    with started(folder, target) as notebook:
        assert get(notebook, URL) == get(notebook, "http://cdn.wild.test/seen") == ""
        assert get(notebook, f"http://localhost:{home_service}") == "at home"
        refused = notebook.run("print(get('https://other.test/seen'))")
        assert "add other.test to --network" in refused.stdout
        assert "private network" in get(notebook, f"http://back.wild.test:{home_service}")
        direct = notebook.attempt(f"import socket; socket.create_connection(('{SERVER}', 80))")
        assert "unreachable" in direct.error
        assert "--network true" in direct.stderr + direct.shown
        burst = notebook.run(f"%%fabric bubblewrap\n{HELPERS}print(get('https://other.test/seen'))")
        assert "add other.test to --network" in burst.stdout
        for line in (f"%fabric handoff {host.words}", f"%%fabric {host.words}\n1"):
            assert "--network true" in notebook.error(line)
        notebook.run("%fabric handoff local --network true")
        assert get(notebook, "https://other.test/seen") == ""


def test_the_default_sandbox_has_the_network_but_not_this_computers_loopback(folder, home_service):
    with socket.socket(socket.AF_UNIX) as abstract, started(folder, "local") as notebook:
        abstract.bind("\0service")
        abstract.listen()
        assert get(notebook, URL) == printed(notebook, "os.environ.get('https_proxy', '')") == ""
        attempts = [
            f"urllib.request.urlopen('http://127.0.0.1:{home_service}')",
            "import socket; socket.socket(socket.AF_UNIX).connect('\\0service')",
        ]
        for attempt in attempts:
            outcome = notebook.attempt(attempt)
            assert "refused" in outcome.error
            assert "--network host" in outcome.stderr + outcome.shown
        notebook.run("%fabric handoff local --network host")
        notebook.run("\n".join(attempts))


def test_a_machine_without_a_network_gets_one(folder, home_service):
    with offline_server() as node, Proxy(node.port) as link:
        words = node.through(link).words
        with started(folder, f"{words} --proxy", FABRIC_LINK_TIMEOUT="3") as notebook:
            assert "unreachable" in notebook.error(
                f"import socket; socket.create_connection(('{SERVER}', 80))"
            )
            assert printed(notebook, "len(get('https://other.test/zeros?mb=20'))") == "20000000"
            notebook.run("%pip install --isolated --index-url https://other.test/simple tiny")
            assert notebook.value("import tiny; tiny.__name__") == "'tiny'"
            for name in ("back.test", "private.test", PRIVATE_SERVER, THIS_COMPUTER, "0.0.0.0", "2130706433"):
                assert f"add {name}:{home_service} to --network" in get(
                    notebook, f"http://{name}:{home_service}"
                )

            # The first request that fails may have been cut in its middle, where no reason can be given.
            waits = f"print('ready')\nwhile not get('{URL}'): pass\nsaid = get('{URL}')"
            request = notebook.send(f"{waits}\nopen(os.path.expanduser('~/said'), 'w').write(said)")
            notebook.await_text(request, "ready")
            link.refuse()
            said = node.home / "said"
            assert "the link to it is down" in until(lambda: said.exists() and said.read_text(), 30)
            link.mend()
            notebook.finish(request)
            assert get(notebook, URL) == ""


def test_other_users_of_a_server_cannot_use_it(folder, host):
    with started(folder, f"{host.words} --proxy --network private.test") as notebook:
        assert get(notebook, "http://private.test/seen") == ""
        url = printed(notebook, "os.environ['https_proxy']")

        def curl(user, proxy):
            command = ["curl", "-s", "-w", "%{http_code}", "-x", proxy, "http://private.test/seen"]
            return subprocess.run(command, user=user, capture_output=True, text=True).stdout[-3:]

        assert curl(host.user, url) == "200"
        assert curl(host.user, url.partition("@")[2]) == "407"
        assert curl("nobody", url) == "000"


def test_this_computers_own_proxy_is_used(monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://ada:pw@{SERVER}:3128")
    monkeypatch.setenv("API_KEY", VALUE)
    with Sandbox.create(
        "bubblewrap", network=False, proxy=True, secret="API_KEY@only.inside.test"
    ) as sandbox:
        assert sandbox.exec("curl -sS -w %{http_code} https://also.inside.test/seen").stdout == "200"
        assert sandbox.exec("curl -sS -H Authorization:$API_KEY https://only.inside.test/seen").stdout == SEEN
        with pytest.raises(UsageError, match="--network true"):
            sandbox.delegate("subprocess", trust=True)


def test_the_command_line_serves_a_sandbox_that_it_visits(folder, monkeypatch):
    def fabric(*words):
        done = subprocess.run(
            [sys.executable, "-m", "fabric_kernel", *words], cwd=folder, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    request = f"curl -sS -H Authorization:$API_KEY {URL}"
    assert "API_KEY is not set" in fabric("create", "-p", "local", "--secret", "API_KEY@api.test")
    monkeypatch.setenv("API_KEY", VALUE)
    fabric("create", "-p", "local", "--secret", "API_KEY@api.test")
    try:
        assert fabric("exec", request) == SEEN
        monkeypatch.delenv("API_KEY")
        assert "get no secret. API_KEY is not set" in fabric("exec", request)
    finally:
        fabric("stop")


def test_a_container_with_a_list_and_a_secret(monkeypatch, folder):
    monkeypatch.setenv("API_KEY", VALUE)
    with private_podman() as environment:
        point_at(monkeypatch, environment)
        with Sandbox.create(
            "podman",
            workspace=folder,
            image=KERNEL_IMAGE,
            network=["cdn.wild.test"],
            secret="API_KEY@api.test",
        ) as sandbox:
            urls = [URL, "https://cdn.wild.test/zeros?mb=0", "https://other.test/seen"]
            lines = sandbox.run_code(f"{HELPERS}for url in {urls}: print(get(url))").stdout.splitlines()
            assert lines[:2] == [SEEN, ""]
            assert "add other.test to --network" in lines[2]
            (folder / ".env").write_text(f"API_KEY={VALUE}")
            for _ in range(2):
                with pytest.raises(SandboxError, match=r"could read API_KEY in \.env"):
                    sandbox.exec("cat .env")
            with sandbox.handoff("podman", image=KERNEL_IMAGE) as new:
                assert new.exec("cat .env").stdout == new.exec("echo API_KEY=$API_KEY").stdout
