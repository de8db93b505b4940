"""`%fabric forward`, to servers that cells start."""

import hashlib
import os
import socket
import urllib.request

import psutil
import pytest
from websockets.sync.client import connect

from tests.support.needs import need_program
from tests.support.notebook import WAIT, Notebook
from tests.support.sshd import Sshd, free_port

APART = "bubblewrap --network false"
SERVERS = """
import hashlib, http.server, socket, socketserver, threading

def start(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()

def serve_page(port, text):
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + text.encode())
    start(http.server.ThreadingHTTPServer(("127.0.0.1", port), Page))

def serve_digest(address, family=socket.AF_INET):
    class Digest(socketserver.StreamRequestHandler):
        def handle(self):
            data = self.rfile.read()
            self.wfile.write(hashlib.sha256(data).digest() + data)
    class Server(socketserver.ThreadingTCPServer):
        address_family = family
    start(Server(address, Digest))
"""


def page(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=WAIT) as response:
        return response.read().decode()


def round_trip(port, data):
    with socket.create_connection(("127.0.0.1", port), WAIT) as client:
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        return client.makefile("rb").read()


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, module_home):
    need_program("bwrap")
    with Notebook(tmp_path_factory.mktemp("project"), APART) as notebook:
        notebook.run(SERVERS)
        yield notebook


def test_large_streams_half_close_and_ipv6(notebook):
    first, second, data = free_port(), free_port(), os.urandom(20 << 20)
    notebook.run(f"serve_digest(('127.0.0.1', {first})); serve_digest(('::1', {second}), socket.AF_INET6)")
    forward = notebook.fabric(f"forward {first}")
    assert forward == {"port": first, "local_port": first, "url": f"http://127.0.0.1:{first}"}
    assert round_trip(first, data) == hashlib.sha256(data).digest() + data
    local = notebook.fabric(f"forward {second} {free_port()}")["local_port"]
    assert round_trip(local, b"") == hashlib.sha256().digest()
    listening = [
        each.laddr for each in notebook.process.net_connections() if each.status == psutil.CONN_LISTEN
    ]
    assert [each.ip for each in listening if each.port in (first, local)] == ["127.0.0.1"] * 2


def test_a_client_that_does_not_read_holds_up_only_its_own_server(notebook):
    port = free_port()
    notebook.run(
        f"flood = socket.create_server(('127.0.0.1', {port}))\n"
        "def pour():\n    client, sent = flood.accept()[0], 0\n    client.settimeout(0.5)\n"
        "    try:\n        while sent < 1 << 30: sent += client.send(bytes(1 << 20))\n"
        "    except TimeoutError: return sent"
    )
    with socket.create_connection(("127.0.0.1", notebook.fabric(f"forward {port}")["local_port"])):
        assert int(notebook.value("pour()")) < 64 << 20


def test_websockets(notebook):
    port = free_port()
    notebook.run(
        "import tornado.web, tornado.websocket\nclass Echo(tornado.websocket.WebSocketHandler):\n"
        "    def on_message(self, text): self.write_message(text.upper())\n"
        f"tornado.web.Application([('/', Echo)]).listen({port}, '127.0.0.1')"
    )
    with connect(notebook.fabric(f"forward {port}")["url"].replace("http", "ws"), proxy=None) as client:
        for word in ("one", "two"):
            client.send(word)
            assert client.recv(WAIT) == word.upper()


def test_listing_repeating_stopping_and_mistakes(notebook):
    notebook.run("%fabric forward --stop")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "address already in use" in notebook.error(f"%fabric forward 80 {port}")
        forward = notebook.fabric(f"forward {port}")
    assert forward["local_port"] != port and notebook.fabric(f"forward {port}") == forward
    assert notebook.fabric("forward") == {"forwards": [forward]}
    assert round_trip(forward["local_port"], b"") == b""
    assert f"nothing listened on port {port}" in notebook.run("pass").stderr
    assert notebook.fabric(f"forward {port} --stop") == {"stopped": [port]}
    with pytest.raises(ConnectionRefusedError):
        round_trip(forward["local_port"], b"")
    for word in ("0", "65536", "http", "²"):
        assert "is not a port" in notebook.error(f"%fabric forward {word}")


def test_it_follows_handoffs_on_and_off_the_hosts_own_network(folder):
    need_program("bwrap")
    early, late = free_port(), free_port()
    with Sshd() as sshd, Notebook(folder, stock=True) as notebook:
        notebook.run(f"%load_ext fabric_kernel\n{SERVERS}\n%fabric handoff subprocess")
        notebook.run(f"serve_page({early}, 'subprocess')")
        urls = {early: notebook.fabric(f"forward {early}")["url"]}
        assert page(urls[early]) == "subprocess"
        for target in (APART, f"{sshd.words} --network true", APART, "host --trust --network true"):
            notebook.run(f"%fabric handoff {target}")
            urls.setdefault(late, notebook.fabric(f"forward {late}")["url"])
            for port, url in urls.items():
                notebook.run(f"serve_page({port}, {target!r})")
                assert page(url) == target
        assert urls[late].endswith(f":{late}")
