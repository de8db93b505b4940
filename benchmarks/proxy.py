"""1 GB through the proxy, beside the same download the other way through a forwarded port."""

import contextlib
import os
import subprocess
import sys
from functools import partial

from benchmarks.measuring import GB, Row, in_turns, peak_memory, scratch, timed
from fabric_kernel.proxy.authority import Authority
from tests.support.notebook import Notebook
from tests.support.sshd import free_port

_SERVER = f"""
import http.server, os, ssl, sys
block = os.urandom(10**6)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.send_header('Content-Length', {GB})
        self.end_headers()
        for _ in range({GB} // len(block)):
            self.wfile.write(block)
server = http.server.HTTPServer(('127.0.0.1', int(sys.argv[2])), Handler)
if sys.argv[1] == 'https':
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain('server.pem')
    server.socket = context.wrap_socket(server.socket, server_side=True)
print(flush=True)
server.serve_forever()
"""
_CURL = ["curl", "--silent", "--show-error", "--fail", "--output", "/dev/null"]


@contextlib.contextmanager
def _serving(folder, command):
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        try:
            yield
        finally:
            server.kill()


def _compare(folder, work, scheme, option):
    port, inner, outer = free_port(), free_port(), free_port()
    serve = [sys.executable, "-c", _SERVER, scheme]
    env = {"KEY": os.urandom(20).hex(), "CURL_CA_BUNDLE": str(folder / "trusted.pem")}
    target = f"bubblewrap --network localhost:{port} {option.format(port=port)}"
    with _serving(folder, [*serve, str(port)]), Notebook(folder, target, env=env) as fabric:
        fabric.run(f"import subprocess as s; s.Popen({[*serve, str(inner)]}, stdout=-1).stdout.readline()")
        fabric.run(f"%fabric forward {inner} {outer}")
        by_proxy = partial(fabric.run, f"s.run({[*_CURL, f'{scheme}://localhost:{port}']}, check=True)")
        forwarded = [*_CURL, "--noproxy", "*", f"{scheme}://localhost:{outer}"]
        by_forward = partial(subprocess.run, forwarded, env=os.environ | env, check=True)
        with peak_memory(fabric.process) as peak:
            times = in_turns(3, partial(timed, by_proxy), partial(timed, by_forward))
    yield Row(f"download of 1 GB through the proxy, {work}", "a forwarded port", *times, 1.3)
    yield Row("the host's memory meanwhile", "the limit", peak[0], 200e6, 1, "B")


def rows():
    with scratch() as folder:
        authority = Authority(folder.parent / "authority.pem")
        (folder / "trusted.pem").write_text(authority.certificate)
        (folder / "server.pem").write_bytes(authority.issue("localhost"))
        yield from _compare(folder, "HTTP", "http", "")
        yield from _compare(folder, "HTTPS", "https", "")
        yield from _compare(folder, "HTTPS with a secret", "https", "--secret KEY@localhost:{port}")
