"""One Dask worker. It has no nanny: the host starts it again if it ends."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import json
import logging
import os
import sys
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Worker
from distributed.system import MEMORY_LIMIT

from fabric_kernel.common.cluster.comms import PREFIX, Transport
from fabric_kernel.common.cluster.project import ProjectModules
from fabric_kernel.common.layout import WORKSPACE_VARIABLE
from fabric_kernel.common.requests.cluster import WorkerSetup


def main() -> None:
    setup: WorkerSetup = json.load(sys.stdin)
    # When memory runs out the worker should go, not the agent that can start another.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("500")
    asyncio.run(_work(setup))


async def _work(setup: WorkerSetup) -> None:
    modules = ProjectModules(os.environ[WORKSPACE_VARIABLE])

    def check_modules_at_each_message(comm: Any) -> None:
        """Between its first bytes and its unpickling, which imports."""
        read_bytes = comm.stream.read_bytes

        async def read_then_check(*arguments: Any) -> bytes:
            data = await read_bytes(*arguments)
            modules.forget_if_edited()
            return data

        comm.stream.read_bytes = read_then_check

    member = setup["member"]
    Transport(member, check_modules_at_each_message)
    # Where Slurm does not confine a job, it sees the whole node.
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE") or CPU_COUNT)
    worker = await Worker(
        setup["scheduler"],
        host=f"{PREFIX}{member['id']}",
        name=member["id"],
        nthreads=setup["threads"] or max(cpus // setup["neighbours"], 1),
        memory_limit=setup["memory"] or MEMORY_LIMIT // setup["neighbours"],
        local_directory=dask.config.get("temporary-directory", None) or sys.argv[1],
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.WARNING,
    )
    gc.freeze()
    gc.enable()
    await worker.finished()
    os._exit(0)  # An ordinary exit would wait for the threads of tasks that nobody wants any more.
