"""Run a notebook in a sandbox, and move it between machines with its state.

This file travels to every sandbox with the agent, so it stays valid Python 3.10 and imports lazily.
"""

from __future__ import annotations

__version__ = "0.1.0"
