"""`subprocess`: a process on this computer, with no isolation."""

from __future__ import annotations

import os
import sys

from fabric_kernel.providers.contract import Request

if sys.platform == "win32":
    from fabric_kernel.providers.windows import WindowsProvider as Base
else:
    from fabric_kernel.providers.kept import KeptProvider as Base

# With these, ipykernel would end with Jupyter's server, and a detached sandbox must outlive that.
_OF_THE_HOST_KERNEL = ("JPY_PARENT_PID", "JPY_INTERRUPT_EVENT")


class SubprocessProvider(Base):
    name = "subprocess"
    summary = "a process on this computer, not isolated"
    isolated = False

    def launcher(self, request: Request) -> tuple[list[str], dict[str, str]]:
        withheld = {*_OF_THE_HOST_KERNEL, *(each.name for each in self.target.secret)}
        return [], {name: value for name, value in os.environ.items() if name not in withheld}
