"""Runs `inside_a_made_up_internet.py`, in a network that has only its own servers."""

import sys
from pathlib import Path

import pytest

from tests.support.internet import run_inside
from tests.support.needs import need_program


@pytest.mark.timeout(400)
def test_the_proxy_in_a_made_up_internet(tmp_path):
    for program in ("bwrap", "slirp4netns", "curl", "git", "node", "ip"):
        need_program(program)
    cases = Path(__file__).with_name("inside_a_made_up_internet.py")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}/t",
        cases,
    ]
    done = run_inside(tmp_path, *command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
