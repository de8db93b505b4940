"""Runs when the kernel that started a job has gone: follows the job, collects it and ends its sandbox.

Arguments: the job's key, this watchdog's name, and `--wait` to wait for the end of stdin first.
"""

from __future__ import annotations

import asyncio
import sys
import time
from pathlib import Path

from fabric_kernel.config.folders import drop_from_import_path
from fabric_kernel.config.log import explain, log_loop_error
from fabric_kernel.errors import AuthError, VersionError
from fabric_kernel.jobs import collection
from fabric_kernel.jobs.record import Job, read_job
from fabric_kernel.sandbox.watchdog import Log

_LOCK_SECONDS = 5.0
_LONGEST_PAUSE = 60.0
_GIVE_UP_AFTER = 7 * 24 * 3600.0


async def watch(job: Job) -> None:
    """Without it the results wait on the machine, so it may give up. The next command starts another."""
    log, pause, started = Log(job.sandbox_id), 1.0, time.monotonic()
    while not (lock := job.try_lock("watcher")):
        if time.monotonic() - started > _LOCK_SECONDS:
            return
        await asyncio.sleep(0.1)
    while read_job(job.key) and time.monotonic() - started < _GIVE_UP_AFTER:
        try:
            job.refresh()
            with collection.session_for(job, log) as session:
                await collection.follow(session, job, as_watcher=True)
            break
        except (AuthError, VersionError) as error:  # A refused login is never tried again unattended.
            log.notice(f"{error} `fabric jobs` can ask you.")
            break
        except Exception as error:
            log.notice(f"Job '{job.name}' can't be followed yet. {explain(error)}")
        await asyncio.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)
    lock.release()


def main() -> None:
    key, _, *flags = sys.argv[1:]
    if ("--wait" in flags and sys.stdin.readline()) or (job := read_job(key)) is None:
        return
    drop_from_import_path(Path(job.root))
    with asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(log_loop_error)
        runner.run(watch(job))


if __name__ == "__main__":
    main()
