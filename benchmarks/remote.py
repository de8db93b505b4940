"""A real sshd behind a proxy that adds a 50 ms round trip: cells beside sshpyk, uploads beside rsync."""

import contextlib
import importlib.util
import multiprocessing
import os
import shutil
import subprocess
from functools import partial
from types import SimpleNamespace

from benchmarks.measuring import (
    GB,
    Row,
    cell_time,
    in_turns,
    make_files,
    peak_memory,
    scratch,
    start_to_first_result,
    timed,
)
from tests.support.far_account import far_python
from tests.support.notebook import Notebook
from tests.support.proxy import Proxy
from tests.support.sshd import Sshd

ROUND_TRIP = 0.05


def _serve_proxy(port, parent):
    with Proxy(port, ROUND_TRIP / 2) as proxy:
        parent.send(proxy.port)
        parent.recv()


@contextlib.contextmanager
def _distant_host():
    """The host, the words that name it to Fabric, and an OpenSSH configuration that calls it `far`."""
    ours, theirs = multiprocessing.Pipe()
    # sshpyk reaches its kernel through forwarded ports.
    with Sshd(settings=["PermitOpen localhost:*"]) as host:
        # In a process of its own, so that it does not wait for this one's interpreter lock.
        proxy = multiprocessing.Process(target=_serve_proxy, args=(host.port, theirs), daemon=True)
        proxy.start()
        port = ours.recv()
        way = host.through(SimpleNamespace(port=port))
        config = host.folder / "far_config"
        far = f"Host far\nHostName 127.0.0.1\nPort {port}\nUser {host.user}\n"
        config.write_text(f'Include "{way.target.ssh_config}"\n{far}')
        yield host, way.words, config
        ours.send(None)
        proxy.join()


def _sshpyk(folder, config):
    """It needs a control socket, which stays open between its kernels here, as it would for a user."""
    shared = config.with_name("sshpyk_config")
    control = f"ControlMaster auto\nControlPath {config.parent}/control\nControlPersist 30\n"
    shared.write_text(config.read_text() + control)
    notebook = Notebook(folder, stock=True)
    settings = {"ssh_host_alias": "far", "ssh_config": str(shared), "remote_python": str(far_python())}
    settings |= {"remote_kernel_name": "python3", "raise_on_ssh_config_error": False}
    settings["persistent_file"] = str(folder.parent / f"sshpyk-{os.urandom(4).hex()}.json")
    provisioner = {"provisioner_name": "sshpyk-provisioner", "config": settings}
    notebook.manager.kernel_spec.metadata = {"kernel_provisioner": provisioner}
    return notebook


def rows():
    with scratch() as folder, _distant_host() as (host, words, config):
        if importlib.util.find_spec("sshpyk"):
            kernels = (partial(Notebook, folder, words), partial(_sshpyk, folder, config))
            starts = [lambda make=make: start_to_first_result(make(), handshake=True) for make in kernels]
            in_turns(1, *starts)
            yield Row("start to first result over SSH", "sshpyk", *in_turns(3, *starts))
            with kernels[0]() as fabric, kernels[1]() as other:
                cells = [partial(cell_time, each, cells=10) for each in (fabric, other)]
                yield Row("a trivial cell over SSH", "sshpyk", *in_turns(5, *cells))
        make_files(folder / "files", 10_000)
        with Notebook(folder, words) as fabric:
            fabric.run("1")
            took = cell_time(fabric, cells=100)
            yield Row("a trivial cell over SSH, 10,000 files", "the round trip", took, ROUND_TRIP, 1.4)
        outside = shutil.move(folder / "files", folder.parent)
        with Notebook(folder, words) as fabric:
            fabric.run("1")
            yield from _uploads(fabric, host, config, outside)


def _uploads(fabric, host, config, small):
    def by_fabric(source):
        took = timed(lambda: fabric.run(f"%fabric upload {source} copy"))
        fabric.run("!rm -r copy\n%fabric sync")
        return took

    def by_rsync(source):
        command = ["rsync", "-a", "-e", f"ssh -F {config}", source, "far:copy/"]
        took = timed(lambda: subprocess.run(command, check=True))
        shutil.rmtree(host.home / "copy")
        return took

    both = [partial(by, small) for by in (by_fabric, by_rsync)]
    yield Row("upload of 10,000 small files", "rsync over ssh", *in_turns(3, *both), 1.2)
    with open(large := fabric.folder.parent / "large", "wb") as file:
        for _ in range(100):
            file.write(os.urandom(GB // 100))
    with peak_memory(fabric.process) as peak:
        yield Row("upload of 1 GB", "rsync over ssh", by_fabric(large), by_rsync(large), 1.2)
    yield Row("the host's memory meanwhile", "the limit", peak[0], 200e6, 1, "B")
