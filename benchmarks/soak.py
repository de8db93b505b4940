"""Handoffs of a real project with random faults: nothing lost, nothing left, host memory flat.

    python -m benchmarks.soak [--handoffs 1000] [--seed 1] [--providers subprocess,docker,podman,ssh,...]

It exits with 1 at the first wrong state, if anything is left at the end, or if the host's memory grew.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import soak_project
from fabric_kernel.sandbox.lifetime.record import all_records
from fabric_kernel.testing.faults import CUT_THE_LINK, SEGFAULT
from fabric_kernel.testing.kernels import OFF_THE_INDEX, assert_nothing_is_left
from tests.support import engines
from tests.support.lifecycle import autosaved_cell
from tests.support.notebook import Notebook, until
from tests.support.proxy import Proxy
from tests.support.sshd import Sshd

PROVIDERS = ("subprocess", "bubblewrap", "ssh")
ENGINES = {"docker": engines.private_docker, "podman": engines.private_podman}
FAULTS = {"none": 8, "cut": 3, "stall": 1, "delay": 1, "interrupt": 2, "kill target": 1, "crash": 1}
MAX_GROWTH = 15e6

SETUP = """\
import hashlib, os, random, threading
class Ledger(list):
    def total(self): return sum(self)
ledger = Ledger(); holder = {"same": ledger}
ballast = bytearray(random.Random(0).randbytes(1 << 20))
"""
ADVANCE = "ledger.append({0}); ballast[{0}] ^= 1"
STATE = 'ledger.total(), len(ledger), holder["same"] is ledger, hashlib.sha256(ballast).hexdigest()[:16]'


class Soak:
    def __init__(self, notebook, project, targets, proxy, seed):
        self.notebook, self.project, self.targets, self.proxy = notebook, project, targets, proxy
        self.random = random.Random(seed)
        self.faults, self.arrivals = collections.Counter(), collections.Counter()
        self.file_events = collections.Counter()
        self.event = self.fault = None
        self.turned_back = 0
        self.sandboxes, self.memory, self.seconds = set(), [], [1.0]
        self.here = notebook.fabric("status")["sandbox_id"]
        self.provider = "subprocess"
        notebook.run(SETUP + soak_project.SETUP + CUT_THE_LINK)

    def hand_off(self, number):
        """Changes the state, then tries until it has moved, checking it after every try."""
        self.notebook.run(ADVANCE.format(number))
        self.project.advance(self.notebook)
        self.event = self.project.suffer(self.notebook, self.provider == "ssh")
        self.file_events[self.event] += 1
        expected = self.notebook.value(STATE)
        total = number * (number + 1) // 2
        assert expected.startswith(f"({total}, {number}, True"), expected
        while True:
            (self.fault,) = self.random.choices(list(FAULTS), list(FAULTS.values()))
            moved = self._attempt(self.fault, self.random.random())
            assert self.notebook.value(STATE) == expected
            self.project.check_sandbox(self.notebook)
            if moved:
                self.project.check_home()
                self.memory.append(self.notebook.process.memory_info().rss)
                return

    def _attempt(self, fault, share):
        notebook, moment = self.notebook, share * statistics.median(self.seconds[-9:])
        # Three handoffs in four, or more, cross to or from the server.
        weights = [len(self.targets) if name == "ssh" != self.provider else 1 for name in self.targets]
        (provider,) = self.random.choices(list(self.targets), weights)
        if fault in ("stall", "delay") and "ssh" not in (provider, self.provider):
            provider, fault = ("ssh", fault) if "ssh" in self.targets else (provider, "none")
        self.faults[fault] += 1
        if fault == "crash":
            self._await_autosave()
            assert "SIGSEGV" in notebook.error(SEGFAULT)
        elif fault == "cut":
            notebook.run(f"threading.Timer({moment}, cut_the_link).start()")
        self.proxy.delay = 0.05 * (fault == "delay")
        known, started = {record.id for record in all_records()}, time.monotonic()
        request = notebook.send(f"%fabric --json handoff {self.targets[provider]} --new --trust")
        if fault in ("cut", "stall", "interrupt", "kill target"):
            time.sleep(moment)
            self._inject(fault, known)
        self.sandboxes |= {record.id for record in all_records()}
        outcome = notebook.finish(request)
        if fault in ("interrupt", "kill target"):
            notebook.attempt("pass")  # A fault that came after the move may land here.
        if outcome.error:
            assert fault in ("interrupt", "kill target", "cut"), outcome.error
            assert notebook.fabric("status")["sandbox_id"] == self.here, outcome.error
            self.turned_back += 1
            return False
        self.seconds.append(time.monotonic() - started)
        self.here, self.provider = json.loads(outcome.stdout)["sandbox_id"], provider
        if provider == "ssh":
            self.project.on_server = Path(notebook.fabric("status")["sandbox_workspace"])
        self.sandboxes.add(self.here)
        self.arrivals[provider] += 1
        return True

    def _await_autosave(self):
        cell = self.notebook.run("pass").reply["execution_count"]
        until(lambda: autosaved_cell(self.notebook.folder) == cell)

    def _inject(self, fault, known):
        if fault == "cut":
            self.proxy.cut()
        elif fault == "stall":
            self.proxy.stall()
            time.sleep(1)
            self.proxy.mend()
        elif fault == "interrupt":
            self.notebook.manager.interrupt_kernel()
        else:
            for record in all_records():
                if record.id not in known:
                    kill_kernel_of(record.id)


def kill_kernel_of(sandbox_id):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(f"/{sandbox_id}-" in word and word.endswith(".json") for word in process.cmdline()):
                process.kill()


def run(stack, options):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
    os.environ.update(OFF_THE_INDEX, FABRIC_HOME=str(folder / "home"))
    project = soak_project.Project(folder / "project", options.seed)
    host = stack.enter_context(Sshd())
    proxy = stack.enter_context(Proxy(host.port))
    targets = {name: host.through(proxy).words if name == "ssh" else name for name in options.providers}
    for name in ENGINES.keys() & targets.keys():
        os.environ.update(stack.enter_context(ENGINES[name]()))
        targets[name] += f" --image {engines.KERNEL_IMAGE}"
    offline = "".join(f" --env {name}={value}" for name, value in OFF_THE_INDEX.items())
    targets = {name: words + offline for name, words in targets.items()}

    started = time.monotonic()
    with Notebook(project.folder, "subprocess") as notebook:
        soak = Soak(notebook, project, targets, proxy, options.seed)
        for number in range(1, options.handoffs + 1):
            try:
                soak.hand_off(number)
            except AssertionError as error:
                error.add_note(f"Handoff {number}, after {soak.event} and then '{soak.fault}'")
                raise
            print(
                number,
                soak.event,
                soak.provider,
                f"{soak.memory[-1] / 1e6:.1f} MB",
                file=sys.stderr,
                flush=True,
            )
        files = notebook.process.num_fds()
    assert_nothing_is_left(*soak.sandboxes)
    assert not host.processes()
    for name in ENGINES.keys() & targets.keys():
        assert not engines.run({}, name, "ps", "--all", "--quiet").stdout
    project.check_home()

    quarter = max(1, options.handoffs // 4)
    memory = [statistics.median(soak.memory[at : at + quarter]) for at in range(0, options.handoffs, quarter)]
    print(f"{options.handoffs} handoffs in {time.monotonic() - started:.0f} s: nothing lost, nothing left")
    print(f"arrivals: {dict(soak.arrivals)}\nfaults: {dict(soak.faults)}\nturned back: {soak.turned_back}")
    print(f"file events: {dict(soak.file_events)}")
    print(f"host memory by quarter, MB: {[round(each / 1e6, 1) for each in memory]}; open files: {files}")
    assert memory[-1] - memory[min(1, len(memory) - 1)] < MAX_GROWTH, "the host's memory grew"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--handoffs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--providers", type=lambda text: text.split(","), default=PROVIDERS)
    with contextlib.ExitStack() as stack:
        run(stack, parser.parse_args())


if __name__ == "__main__":
    main()
