"""`python -P -m fabric_kernel.kernel -f CONNECTION_FILE`"""

import gc

from fabric_kernel.kernel.late_import import put_off

gc.disable()  # Imports make no garbage worth looking for.
put_off("asyncio")  # A local sandbox is launched without it, and then starts beside its import.

from fabric_kernel.kernel.app import main  # noqa: E402

main()
