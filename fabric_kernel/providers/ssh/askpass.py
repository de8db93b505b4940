"""The program behind `SSH_ASKPASS`: passes one prompt to Fabric's socket, and prints the answer.

It is run as a script, so it imports nothing of Fabric's.
"""

import json
import os
import signal
import socket
import sys


def main(path: str, prompt: str = "") -> None:
    kind = os.environ.get("SSH_ASKPASS_PROMPT", "")
    try:
        with socket.socket(socket.AF_UNIX) as fabric:
            fabric.connect(path)
            fabric.sendall(json.dumps([kind, prompt]).encode() + b"\n")
            answer = fabric.makefile("rb").readline()
    except OSError:
        answer = b""
    if answer:
        sys.stdout.buffer.write(answer)
    elif kind:
        sys.exit(1)
    else:
        # `ssh` would send an empty password, which counts towards locking the account. The group is the
        # one that Fabric made for this login.
        os.killpg(0, signal.SIGTERM)


if __name__ == "__main__":
    main(*sys.argv[1:3])
