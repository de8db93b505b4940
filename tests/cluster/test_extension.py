"""Workers end with their notebook, and the extension's own shell can have a cluster."""

import psutil

from fabric_kernel.sandbox.lifetime.record import all_records
from tests.support.needs import need_program
from tests.support.notebook import Notebook, until


def test_the_extensions_shell_gets_a_client_and_its_workers_end_when_it_is_killed(folder):
    need_program("bwrap")
    with Notebook(folder, stock=True) as notebook:
        notebook.run("%load_ext fabric_kernel")
        assert "--trust" in notebook.error("%fabric cluster bubblewrap --workers 1")
        assert not all_records()
        notebook.run("%fabric cluster subprocess --workers 1 --threads 3 --as pool")
        assert notebook.value("list(pool.nthreads().values())") == "[3]"
        worker = psutil.Process(int(notebook.value("import os\npool.submit(os.getpid).result()")))
        notebook.process.kill()
        until(lambda: not all_records())
        assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE
