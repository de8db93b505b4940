"""The public classes: `AsyncSandbox` does the work, and `Sandbox` waits for it."""

from fabric_kernel.sandbox.api.asynchronous import AsyncSandbox
from fabric_kernel.sandbox.api.blocking import Sandbox

__all__ = ["AsyncSandbox", "Sandbox"]
