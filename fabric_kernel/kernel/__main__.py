"""`python -P -m fabric_kernel.kernel -f CONNECTION_FILE`"""

import gc

gc.disable()  # Imports make no garbage worth looking for.

from fabric_kernel.kernel.app import main  # noqa: E402

main()
