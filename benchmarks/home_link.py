"""A far server behind a home connection, and what crosses that."""

import contextlib
import subprocess
from typing import NamedTuple

from benchmarks.measuring import Row, timed
from tests.support.notebook import Notebook
from tests.support.proxy import Proxy
from tests.support.sshd import Sshd

ROUND_TRIP, BYTES_PER_SECOND = 0.05, 5e6


class Cost(NamedTuple):
    seconds: float
    bytes: int
    round_trips: int

    def __str__(self):
        return f"{self.bytes / 1e6:.2f} MB, {self.round_trips} round trips"

    def row(self, work, against, theirs, at_most):
        return Row(work, against, self.seconds, theirs.seconds, at_most, note=f"{self}; against {theirs}")

    def share_row(self, work, size, at_most):
        return Row(work, "its size", self.bytes, size, at_most, "B", f"{self}, {self.seconds:.2f} s")


class HomeLink:
    def __init__(self, host, proxy):
        way = host.through(proxy)
        self.words, self.proxy = way.words, proxy
        self._ssh = ["ssh", "-F", way.target.ssh_config, "-p", str(proxy.port)]
        self._login = f"{host.user}@127.0.0.1"

    def cost(self, action):
        """Bytes are counted both ways, as they are on the wire."""
        sent, trips = self.proxy.bytes, self.proxy.round_trips
        seconds = timed(action)
        return Cost(seconds, self.proxy.bytes - sent, self.proxy.round_trips - trips)

    def rsync(self, source, *flags):
        command = ["rsync", "-a", *flags, "-e", " ".join(self._ssh), source, f"{self._login}:by-hand/"]
        subprocess.run(command, check=True)

    def run(self, command):
        subprocess.run([*self._ssh, self._login, command], check=True)


@contextlib.contextmanager
def home_link(folder):
    """The server has been used once, from `folder`, so it has what Fabric needs."""
    with Sshd() as host, Proxy(host.port, ROUND_TRIP / 2) as proxy:
        link = HomeLink(host, proxy)
        with Notebook(folder) as notebook:
            notebook.run("import pandas")
            notebook.fabric(f"handoff {link.words}")
        proxy.rate = BYTES_PER_SECOND
        yield link
