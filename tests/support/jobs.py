"""What the tests of jobs share."""

import contextlib
import json
import subprocess
import sys

import psutil

from fabric_kernel.jobs.record import find_job
from tests.support.notebook import WAIT, until


def start(notebook, line, code):
    return json.loads(notebook.run(f"%%fabric {line} --json\n{code}").stdout)


def in_terminal(folder, *words):
    command = [sys.executable, "-m", "fabric_kernel", *words]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=WAIT, check=True
    ).stdout


def watchdogs_of(job):
    return [each for each in psutil.process_iter(["cmdline"]) if job.key in (each.info["cmdline"] or ())]


def switch_off(notebook, *names):
    """As when the laptop's battery dies: the kernel is killed, and the watchdogs of these jobs first."""
    for name in names:
        for process in until(lambda name=name: watchdogs_of(find_job(notebook.folder, name))):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    notebook.process.kill()
