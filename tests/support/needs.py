"""Engines that a test needs: a skip on a laptop, a failure in CI."""

import os
import shutil
from pathlib import Path

import pytest

# `scripts/test` puts interpreters, images and wheels here, and keeps them between runs.
CACHE = Path(os.environ.get("FABRIC_TEST_CACHE", Path.home() / ".cache" / "fabric-kernel-tests"))


def missing(what):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is missing; scripts/test installs it")
    pytest.skip(f"{what} is missing; scripts/test installs it")


def need_program(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or missing(name)
