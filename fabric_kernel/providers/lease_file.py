"""A lease for services that have none: the machine's main process ends unless a file is renewed.

Both scripts take the seconds as `$1`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

from fabric_kernel.errors import ProviderError
from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.processes import run_to_end

_LEASE_FILE = '"${HOME:-/tmp}/.fabric-lease"'
_RENEW = f"echo $(($(date +%s) + $1)) >{_LEASE_FILE}"
LEASE_COMMAND = ("sh", "-c", _RENEW, "sh")
HOLD_LEASE = f"""end=$(($(date +%s) + $1))
while [ "$(date +%s)" -le "$end" ]; do
  sleep 1
  read -r renewed 2>/dev/null <{_LEASE_FILE} && end=$renewed
done
exit 0"""


async def renew_lease(spawn: Callable[[Sequence[str]], Awaitable[Process]], seconds: int) -> None:
    if (await run_to_end(await spawn([*LEASE_COMMAND, str(seconds)]))).code:
        raise ProviderError("Fabric can't write its lease in the sandbox's home. Free some disk there.")
