"""The messages of a running command. Each begins with one byte that says what it is."""

import struct

STDIN, STDOUT, STDERR, RESIZE = b"0", b"1", b"2", b"r"
SIZE = struct.Struct("HH")
IN_SHELL = ["sh", "-c", 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"', "sh"]
"""The words before a command line. A sandbox on Windows gives that line to `cmd` instead."""
