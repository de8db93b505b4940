"""Mounts one file over others in a sandbox that already runs.

Run as a script, with the id of a process there, the file, and the paths to cover, as it sees them.
"""

import ctypes
import fcntl
import os
import sys

_NS_GET_USERNS = 0xB701
_MS_BIND = 4096


def main() -> None:
    pid, source, *covered = map(os.fsencode, sys.argv[1:])
    libc = ctypes.CDLL(None)
    mounts = os.open(b"/proc/%s/ns/mnt" % pid, os.O_RDONLY)
    libc.setns(fcntl.ioctl(mounts, _NS_GET_USERNS), 0)  # Fails where this process is in that one already.
    # From here on the files are the sandbox's, so nothing may be imported or run.
    failed = libc.setns(mounts, 0) or any(
        not os.path.samefile(source, path) and libc.mount(source, path, None, ctypes.c_ulong(_MS_BIND), None)
        for path in covered
    )
    os._exit(bool(failed))


if __name__ == "__main__":
    main()
