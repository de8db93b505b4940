"""Connects a sandbox's network namespace to the outside, but not to this computer's loopback.

slirp4netns does that as an ordinary user, by making each of the sandbox's connections anew from out here.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from fabric_kernel.errors import ProviderError

# Reserved for documentation, so unlike the usual 10.0.2.0/24 it hides no real host.
_RANGE, _NAME_SERVER = "198.51.100.0/24", "198.51.100.3"
_NS_GET_USERNS = 0xB701
_RELAY = Path(__file__).resolve().with_name("loopback_relay.py")
# The shell leaves at once, because VS Code signals every descendant of a kernel.
_DETACHED = ("/bin/sh", "-c", '"$0" "$@" &')


def is_possible() -> bool:
    return shutil.which("slirp4netns") is not None and os.access("/dev/net/tun", os.R_OK | os.W_OK)


def resolver_settings() -> bytes:
    """This computer's resolv.conf, with the name server that passes questions on to this computer's."""
    own = Path("/etc/resolv.conf")
    others = re.findall(rb"(?m)^(?:search|domain|options)\b.*\n", own.read_bytes() if own.is_file() else b"")
    return b"".join([f"nameserver {_NAME_SERVER}\n".encode(), *others])


async def connect(pid: int, lifeline: socket.socket, open_ports: Collection[tuple[str, int]]) -> None:
    """Connect the namespace of process `pid` until `lifeline` hangs up.

    `open_ports` are those of this computer's loopback that appear on the sandbox's all the same.
    """
    import fcntl

    with contextlib.ExitStack() as stack:
        stack.callback(os.close, network := os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))
        # Not the process's own user namespace: bubblewrap nests that inside the one that owns the network.
        stack.callback(os.close, user := fcntl.ioctl(network, _NS_GET_USERNS))
        descriptors = (user, network, lifeline.fileno())
        slirp = ["slirp4netns", "--configure", "--mtu=65520", f"--cidr={_RANGE}", "--disable-host-loopback"]
        slirp += [
            "--enable-seccomp",
            f"--exit-fd={lifeline.fileno()}",
            "--ready-fd={ready}",
            "--netns-type=path",
        ]
        await _start(
            [*slirp, f"--userns-path=/proc/self/fd/{user}", f"/proc/self/fd/{network}", "tap0"], descriptors
        )
        if open_ports:
            addresses = [f"{host}:{port}" for host, port in sorted(open_ports)]
            await _start(
                [sys.executable, "-I", "-S", str(_RELAY), "{ready}", *map(str, descriptors), *addresses],
                descriptors,
            )


async def _start(command: list[str], descriptors: Collection[int]) -> None:
    """Returns when the program has written to the descriptor that `{ready}` stands for."""
    ours, theirs = os.pipe()
    with open(ours, "rb", buffering=0) as ready, open(os.memfd_create("output"), "r+b") as output:
        try:
            subprocess.run(
                [*_DETACHED, *(word.replace("{ready}", str(theirs)) for word in command)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[*descriptors, theirs],
                env={"PATH": os.environ.get("PATH", os.defpath)},
                cwd="/",
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        if not await asyncio.to_thread(ready.read, 1):
            said = os.pread(output.fileno(), 400, 0).decode(errors="replace")
            raise ProviderError(" ".join(said.split()))
