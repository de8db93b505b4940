"""What runs inside the job. It is sent as text, to whichever Python 3 the node has.

Slurm ends a step's processes with the step, and a step ends with its connection. So the batch script
(`serve`) starts every process, and a step (`run`) only lends it its stdin, stdout and stderr.
"""

import array
import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

_PR_SET_CHILD_SUBREAPER = 36
_START_SECONDS = 60


def folder_of(sandbox_id: str) -> str:
    return f"/tmp/{sandbox_id}-job-{os.getuid()}"


def serve(sandbox_id: str, idle_seconds: str) -> None:
    """Returns, which ends the job, once its agent has left, or it has had no process for that long."""
    folder, sockets = folder_of(sandbox_id), f"/tmp/{sandbox_id}-{os.getuid()}"
    os.mkdir(folder, 0o700)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for warning in (signal.SIGUSR1, signal.SIGUSR2):  # What `sbatch --signal` usually sends.
        signal.signal(warning, lambda *_: None)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Daemons stay children, and count.
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(folder + "/socket")
            listener.listen(64)
            _accept(listener, float(idle_seconds), sockets)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        for made in (folder, sockets):
            shutil.rmtree(made, ignore_errors=True)


def _kill_descendants() -> None:
    """Without cgroups, Slurm loses track of daemons. Each round orphans the next generation."""
    while True:
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    os.kill(int(pid), signal.SIGKILL)
        try:
            os.wait()
        except ChildProcessError:
            return


def _accept(listener: socket.socket, idle_seconds: float, sockets: str) -> None:
    """An agent removes the folder `sockets` as it leaves. One that was killed is waited for."""
    last_busy, had_agent = time.monotonic(), False
    while time.monotonic() - last_busy < idle_seconds:
        had_agent = had_agent or os.path.exists(sockets)
        if select.select([listener], [], [], min(idle_seconds / 4, 1))[0]:
            with listener.accept()[0] as step:
                if not os.fork():
                    try:
                        listener.close()
                        signal.signal(signal.SIGTERM, signal.SIG_DFL)
                        _start_for(step)
                    finally:
                        os._exit(0)
            last_busy = time.monotonic()
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            last_busy = time.monotonic()
        except ChildProcessError:
            if had_agent and not os.path.exists(sockets):
                return


def _start_for(step: socket.socket) -> None:
    streams = array.array("i")
    streams.frombytes(step.recvmsg(1, socket.CMSG_LEN(3 * streams.itemsize))[1][0][2])
    argv = [os.fsencode(word) for word in json.loads(step.makefile().readline())]
    try:
        child = subprocess.Popen(argv, stdin=streams[0], stdout=streams[1], stderr=streams[2])
    except OSError as error:
        os.write(streams[2], str(error).encode())
        step.sendall(b"127")
        return
    for stream in streams:
        os.close(stream)

    def end_with_step() -> None:
        step.recv(1)
        child.kill()

    threading.Thread(target=end_with_step, daemon=True).start()
    code = child.wait()
    step.sendall(b"%d" % (code if code >= 0 else 128 - code))


def run(sandbox_id: str, *argv: str) -> None:
    folder, step = folder_of(sandbox_id), socket.socket(socket.AF_UNIX)
    give_up = time.monotonic() + _START_SECONDS
    while step.connect_ex(folder + "/socket"):
        if time.monotonic() > give_up:
            sys.exit("the job's batch script has not started")
        time.sleep(0.05)
    if os.lstat(folder).st_uid != os.getuid():
        sys.exit(folder + " belongs to another user")
    step.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [0, 1, 2]))])
    step.sendall(json.dumps(argv).encode() + b"\n")
    sys.exit(int(step.recv(8) or 255))


if __name__ == "__main__":
    (serve if sys.argv[1] == "serve" else run)(*sys.argv[2:])
