import socket
import subprocess
import sys

import grpc
import pyqwest
import pytest

from tests.support.network import loopback_only


def test_a_child_process_is_refused_other_hosts(monkeypatch):
    # Only the event that precedes a connection is raised: nothing is sent even if the guard fails.
    def announce(host):
        script = f"import sys; sys.audit('socket.connect', None, ({host!r}, 443))"
        return subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)

    with loopback_only(monkeypatch):
        assert announce("127.0.0.1").returncode == 0
        assert "may only connect to loopback" in announce("service.invalid").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_native_transports_reach_only_the_stand_ins_address(monkeypatch):
    with loopback_only(monkeypatch), socket.create_server(("127.0.0.2", 0)) as other:
        address = f"127.0.0.2:{other.getsockname()[1]}"
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError):
            channel.unary_unary("/a/b")(b"", timeout=2)
        with pytest.raises(ConnectionError):
            pyqwest.SyncClient(pyqwest.SyncHTTPTransport()).get(f"http://{address}", timeout=2)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
