"""macOS's branches, run on Linux. Stand-ins answer for the system, so these don't show that a Mac agrees."""

import sys
import types

import pytest


@pytest.fixture
def on_macos(monkeypatch):
    """Call it with the modules that should take this computer for a Mac."""

    def pretend(*modules):
        for module in modules:
            monkeypatch.setattr(module, "sys", types.SimpleNamespace(**vars(sys) | {"platform": "darwin"}))

    return pretend
