"""A sandbox that release 0.1.0 left running, tested with that release's own code."""

import asyncio
import dataclasses
import os
import subprocess
import sys

import pytest

from fabric_kernel.errors import VersionError
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import recorded
from fabric_kernel.sandbox.lifetime import leftovers
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.record import FORMAT, read_record
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.watchdog import Watchdog
from fabric_kernel.testing.kernels import assert_nothing_is_left
from tests.support.clock import ManualClock

RELEASE = "ebcba3f"


@pytest.fixture
def run_release(pytestconfig, tmp_path, folder):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "fabric_kernel"], cwd=pytestconfig.rootpath, capture_output=True
    )
    if archive.returncode:
        pytest.skip("This checkout has no history.")
    (old := tmp_path / "release").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=old, check=True)

    def run(code):
        command = [sys.executable, "-c", f"from fabric_kernel import Sandbox\n{code}"]
        return subprocess.check_output(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": str(old)}, text=True
        )

    return run


async def test_it_is_refused_with_the_way_to_its_variables_and_left_whole(run_release, folder, capsys):
    sandbox_id = run_release(
        "s = Sandbox.create('subprocess'); s.run_code('x = 41'); s.detach('10m'); print(s.id, end='')"
    )
    try:
        session, record = HostSession(folder, Reporter()), read_record(sandbox_id)
        stored = (record.home / "record.json").read_bytes()
        for attempt in (
            recorded.attach(session, record),
            recorded.attach(session, dataclasses.replace(record, format=FORMAT)),  # The greeting tells too.
            recorded.end_recorded(session, record, Reason.FORCED),
        ):
            with pytest.raises(VersionError, match=rf"install 0\.1\.0.*attach {sandbox_id}.*snapshot"):
                await attempt
        assert not await leftovers.forget_if_gone(session, record)

        clock = ManualClock()
        watchdog = asyncio.create_task(Watchdog(record, record.guard, clock).run())
        await clock.run_until(watchdog.done, step=600)
        await watchdog
        assert "0.1.0" in capsys.readouterr().out and (record.home / "record.json").read_bytes() == stored
    finally:
        said = run_release(
            f"s = Sandbox.resume({sandbox_id!r}); print(s.run_code('x + 1').text)\n"
            "s.snapshot('old'); s.stop()"
        )
    assert said == "42\n" and session.store.find(folder, "old").variables["carried"] == ["x"]
    assert_nothing_is_left(sandbox_id)
