"""The guard against a cgroup that kills all its processes at once, with that cgroup's files imitated."""

import subprocess
import sys

import pytest

# The large process fills the cgroup, and this frees it again at its death, as Linux would.
SANDBOX = """
import pathlib, subprocess, sys, threading
from fabric_kernel.agent import memory_guard
root = pathlib.Path(sys.argv[1])
used = root / "sys/fs/cgroup/memory.current"
def start(megabytes):
    code = f"held = b'x' * ({megabytes} << 20); print(flush=True); input()"
    child = subprocess.Popen([sys.executable, "-S", "-c", code], stdin=-1, stdout=-1, stderr=-3)
    child.stdout.readline()
    return child
agent, kernel, helper = start(60), start(30), start(1)
def kill(pid, number, real=memory_guard.send_signal):
    used.write_text("100")
    real(pid, number)
memory_guard.send_signal = kill
memory_guard.start_memory_guard(agent.pid, root)
if threading.active_count() > 1:
    used.write_text("990")
    kernel.wait()
print(agent.poll(), kernel.poll(), helper.poll())
"""


@pytest.mark.parametrize(("kills_all", "codes"), [("1", "None -9 None"), ("0", "None None None")])
def test_only_the_largest_process_dies_and_never_the_agent(kills_all, codes, tmp_path):
    files = {
        "proc/self/cgroup": "0::/",
        "proc/meminfo": "MemAvailable: 1000000 kB",
        "sys/fs/cgroup/memory.oom.group": kills_all,
        "sys/fs/cgroup/memory.max": "1000",
        "sys/fs/cgroup/memory.current": "100",
        "sys/fs/cgroup/memory.stat": "inactive_file 0",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert subprocess.check_output([sys.executable, "-c", SANDBOX, tmp_path], text=True).strip() == codes
