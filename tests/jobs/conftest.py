import subprocess
import sys

import pytest

from fabric_kernel.jobs.record import all_jobs


@pytest.fixture(autouse=True)
def keep_nothing(fabric_home):
    """After a failure, no job of the test's runs for ever."""
    yield
    for job in all_jobs():
        if not job.has_ended:
            command = [sys.executable, "-m", "fabric_kernel", "cancel", job.name, "--force"]
            subprocess.run(command, cwd=job.project, timeout=60, check=False)
