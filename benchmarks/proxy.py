"""1 GB through the proxy, beside the same download the other way through a forwarded port."""

import contextlib
import os
import subprocess
import sys
from functools import partial

from benchmarks.measuring import GB, Row, in_turns, peak_memory, scratch, timed
from fabric_kernel.proxy.authority import Authority
from tests.support.internet import offline_server
from tests.support.notebook import Notebook
from tests.support.proxy import Proxy
from tests.support.sshd import free_port

_SERVER = f"""
import http.server, os, ssl, sys, tempfile
block = os.urandom(10**6)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.send_header('Content-Length', {GB})
        self.end_headers()
        for _ in range({GB} // len(block)):
            self.wfile.write(block)
server = http.server.HTTPServer(('127.0.0.1', int(sys.argv[3])), Handler)
if sys.argv[1] == 'https':
    with tempfile.NamedTemporaryFile('w', buffering=1) as file:
        file.write(sys.argv[2])
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(file.name)
    server.socket = context.wrap_socket(server.socket, server_side=True)
print(flush=True)
server.serve_forever()
"""
_CURL = ["curl", "--silent", "--show-error", "--fail", "--output", "/dev/null"]


@contextlib.contextmanager
def _serving(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        try:
            yield
        finally:
            server.kill()


def _compare(folder, work, scheme, target, *, rounds=3):
    port, inner, outer = free_port(), free_port(), free_port()
    authority = Authority(folder.parent / "authority.pem")
    (trusted := folder / "trusted.pem").write_text(authority.certificate)
    serve = ["-c", _SERVER, scheme, authority.issue("localhost").decode()]
    env = {"KEY": os.urandom(20).hex(), "CURL_CA_BUNDLE": str(trusted)}
    with (
        _serving([sys.executable, *serve, str(port)]),
        Notebook(folder, target.format(port=port), env=env) as fabric,
    ):
        start = f"s.Popen([sys.executable, *{serve}, '{inner}'], stdout=s.PIPE).stdout.readline()"
        fabric.run(f"import subprocess as s, sys\n{start}")
        fabric.run(f"%fabric forward {inner} {outer}")
        by_proxy = partial(fabric.run, f"s.run({[*_CURL, f'{scheme}://localhost:{port}']}, check=True)")
        forwarded = [*_CURL, "--noproxy", "*", f"{scheme}://localhost:{outer}"]
        by_forward = partial(subprocess.run, forwarded, env=os.environ | env, check=True)
        with peak_memory(fabric.process) as peak:
            times = in_turns(rounds, partial(timed, by_proxy), partial(timed, by_forward))
    yield Row(f"1 GB through the proxy, {work}", "a forwarded port", *times, 1.3)
    yield Row("the host's memory meanwhile", "the limit", peak[0], 200e6, 1, "B")


def rows():
    listed, secret = "bubblewrap --network localhost:{port}", " --secret KEY@localhost:{port}"
    with scratch() as folder:
        yield from _compare(folder, "HTTP", "http", listed)
        yield from _compare(folder, "HTTP with a secret", "http", listed + secret)
        yield from _compare(folder, "HTTPS", "https", listed)
        yield from _compare(folder, "HTTPS with a secret", "https", listed + secret)
        with offline_server() as host, Proxy(host.port) as link:
            link.rate, target = 50e6, host.through(link).words + secret
            yield from _compare(folder, "HTTPS with a secret, SSH at 400 Mbit/s", "https", target, rounds=1)
