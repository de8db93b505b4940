"""The check of a Dask cluster on a provider whose machines can reach each other."""

from tests.support.notebook import Notebook

_TRANSFER = """
import os, socket, ssl
first, second = client.nthreads()
data = client.submit(os.urandom, 5_000_000, workers=[first])
size = client.submit(len, data, workers=[second]).result(60)

def connections(dask_worker):
    comms = dask_worker.rpc.available[first] | dask_worker.rpc.occupied[first]
    return {comm.extra_info.get("cipher", "--")[1] for comm in comms}

def without_certificate():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    name, _, host = first.removeprefix("fabric://").split("/")
    with context.wrap_socket(socket.create_connection((host, int(name.partition(":")[2])))) as stream:
        try:
            return stream.recv(1)
        except OSError:
            return b""

size, client.run(connections, workers=[second])[second], client.submit(without_certificate).result(60)
"""


def check_workers_talk_directly(folder, provider, words):
    """The notebook is on `provider`, and two workers on the target in `words`."""
    with Notebook(folder, provider) as notebook:
        assert len(notebook.fabric(f"cluster {words} --workers 2")["workers"]) == 2
        assert notebook.value(_TRANSFER) == "(5000000, {'TLSv1.3'}, b'')"
        assert len(notebook.fabric("cluster stop")["stopped"]) == 2
