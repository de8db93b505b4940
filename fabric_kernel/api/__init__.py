"""The public classes: `AsyncSandbox` does the work, and `Sandbox` waits for it."""

from fabric_kernel.api.asynchronous import AsyncSandbox
from fabric_kernel.api.blocking import Sandbox

__all__ = ["AsyncSandbox", "Sandbox"]
