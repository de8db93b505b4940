"""`python -m fabric_kernel`"""

import sys

if __name__ == "__main__":
    # `-m` puts the current folder first, and a sandbox may have written there.
    if not sys.flags.safe_path:
        del sys.path[0]
    from fabric_kernel.cli import main

    sys.exit(main())
