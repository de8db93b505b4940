"""The messages of a running command. Each begins with one byte that says what it is."""

import struct

STDIN, STDOUT, STDERR, RESIZE = b"0", b"1", b"2", b"r"
SIZE = struct.Struct("HH")
