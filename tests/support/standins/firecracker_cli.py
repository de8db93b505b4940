"""A `firecracker` that boots nothing, with the API of release 1.17 and vsock's handshake.

Its "guest" is Fabric's own listener, on a Unix socket and with a private home. The first lines of the second
drive, which mount things and open the real vsock, are never run here.
"""

import json
import os
import socket
import socketserver
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

FIELDS = {
    "machine-config": ({"vcpu_count", "mem_size_mib"}, {"smt"}),
    "boot-source": ({"kernel_image_path"}, {"boot_args", "initrd_path"}),
    "drives": ({"drive_id", "is_root_device", "path_on_host"}, {"is_read_only"}),
    "vsock": ({"guest_cid", "uds_path"}, set()),
    "actions": ({"action_type"}, set()),
}
GUEST = """
import os, runpy, socket, sys, threading
threading.Thread(target=lambda: (os.read(int(sys.argv[2]), 1), os._exit(0)), daemon=True).start()
listener = socket.socket(socket.AF_UNIX)
listener.bind("guest.sock")
listener.listen()
os.chdir(os.environ["HOME"])
runpy.run_path(sys.argv[1])["serve"](listener)
"""
calls = {}


def refusal(path, body):
    required, optional = FIELDS[path.split("/")[1]]
    if not required <= body.keys() <= required | optional:
        return "An error occurred when deserializing the json body of a request."
    if not 1 <= body.get("vcpu_count", 1) <= 32:
        return "The number of vCPUs must be greater than 0, less than 32."
    if not os.path.isfile(body.get("kernel_image_path") or body.get("path_on_host") or __file__):
        return "No such file or directory (os error 2)"
    if path == "/actions" and Path(calls["/boot-source"]["kernel_image_path"]).read_bytes()[:4] != b"\x7fELF":
        return "Start microvm error: Kernel Loader: Invalid Elf magic number"
    return None


class Api(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        calls[self.path] = body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        Path("calls.json").write_text(json.dumps(calls))
        fault = refusal(self.path, body)
        content = json.dumps({"fault_message": fault}).encode() if fault else b""
        self.send_response(400 if fault else 204)
        if fault:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if fault:
            self.wfile.write(content)
        elif self.path == "/actions":
            boot()

    def log_message(self, *_):
        pass


class Vsock(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.socket(socket.AF_UNIX) as guest:
            if self.request.recv(32) != b"CONNECT 52\n" or guest.connect_ex("guest.sock"):
                return
            self.request.sendall(b"OK 1073741824\n")
            threading.Thread(target=copy, args=(guest, self.request), daemon=True).start()
            copy(self.request, guest)


def copy(source, destination):
    try:
        while data := source.recv(1 << 18):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_RDWR)
    except OSError:
        return


def boot():
    if Path(calls["/drives/rootfs"]["path_on_host"]).read_bytes() == b"no filesystem":
        print(
            "[    0.4] Kernel panic - not syncing: VFS: Unable to mount root fs\nRebooting in 1 seconds..",
            flush=True,
        )
        os._exit(0)
    init = Path(calls["/drives/init"]["path_on_host"])
    assert init.stat().st_size % 512 == 0
    subprocess.run(["sh", "-n", init], check=True)
    os.mkdir("home")
    env = {"HOME": os.path.abspath("home"), "PATH": os.environ["GUEST_PATH"], "PIP_NO_INDEX": "1"}
    env["TMPDIR"] = env["HOME"]
    ended, _ = os.pipe()
    # The guest's end takes its process namespace along, as a VM's end would.
    apart = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    command = [*apart, sys.executable, "-I", "-c", GUEST, os.environ["GUEST_SOURCE"], str(ended)]
    subprocess.Popen(command, env=env, pass_fds=[ended], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    vsock = socketserver.ThreadingUnixStreamServer(calls["/vsock"]["uds_path"], Vsock)
    threading.Thread(target=vsock.serve_forever, daemon=True).start()


if __name__ == "__main__":
    socketserver.UnixStreamServer(sys.argv[sys.argv.index("--api-sock") + 1], Api).serve_forever()
