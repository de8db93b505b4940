"""A job's variables: from its sandbox into this computer's store, and from there into a notebook."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from pathlib import Path
from typing import Any

from fabric_kernel.common.files.removal import remove_tree
from fabric_kernel.common.requests.job import Results
from fabric_kernel.errors import NotFoundError
from fabric_kernel.jobs.record import Job
from fabric_kernel.migration.delivery import Moved, deliver
from fabric_kernel.migration.variables import assign_plain, not_plain
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import ON_HOST, Runtime
from fabric_kernel.sandbox.session import HostSession


async def fetch_results(job: Job, sandbox: LiveSandbox, results: Results) -> dict[str, Any]:
    """Returns the fields of the job's record that say where they are."""
    from fabric_kernel.snapshots import Manifest, answers, shapes

    saved = {**answers.checked(results["saved"], shapes.SavedVariables), "pin": "job"}
    await sandbox.fetch(saved)
    # It belongs to the job's folder, so it is in no workspace's list, and lasts as long as the job.
    manifest = Manifest(
        workspace=str(job.folder),
        provider=sandbox.label,
        untrusted=sandbox.untrusted,
        variables=saved,
        packages=[dict(package) for package in results["packages"]],
    )
    await asyncio.to_thread(sandbox.session.store.add, manifest)
    parcels = {}
    for name in job.outputs:
        if parcel := results["parcels"].get(name):
            data = await sandbox.read_file(parcel["path"])
            parcels[name] = hashlib.sha256(data).hexdigest()
            await asyncio.to_thread(_parcel_path(job, parcels[name]).write_bytes, data)
    return {"snapshot": manifest.id, "parcels": parcels}


async def assign_results(session: HostSession, job: Job, runtime: Runtime, *, trust: bool) -> Moved:
    """From an untrusted job to the host without `trust`, only plain data goes: all of it, or none."""
    if not job.snapshot:
        return Moved()
    manifest = await asyncio.to_thread(session.store.find, job.folder, job.snapshot)
    assert manifest.variables
    if not manifest.untrusted or runtime.label not in ON_HOST or trust or job.trust:
        return await deliver(session, manifest, runtime, replace=False)
    names = [name for name in job.outputs if name in manifest.variables["carried"]]
    if refused := [name for name in names if name not in job.parcels]:
        raise not_plain(refused, runtime.label)

    async def read(name: str) -> bytes:
        return await asyncio.to_thread(_parcel_path(job, job.parcels[name]).read_bytes)

    return await assign_plain({name: job.parcels[name] for name in names}, read, runtime)


def remove_job(session: HostSession, job: Job) -> None:
    """With its output and variables. `Store.collect` frees their space."""
    for summary in session.store.list(job.folder) if job.outputs else ():
        with contextlib.suppress(NotFoundError):  # Another process is removing it too.
            session.store.forget(job.folder, summary.id)
    remove_tree(str(job.folder))


def _parcel_path(job: Job, digest: str) -> Path:
    return job.folder / f"plain-{digest}"
