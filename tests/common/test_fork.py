import subprocess
import sys

import pytest

from fabric_kernel.common import fork

STORM = """
import _imp, gc, signal
from fabric_kernel.common import fork

def interrupt(*_):
    global is_armed
    if is_armed:
        is_armed = False
        raise KeyboardInterrupt

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
signal.signal(signal.SIGALRM, interrupt)
fork.run_in_copy(list)
for microseconds in range(1, 3000, 10):
    try:
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
        fork.run_in_copy(list)
        is_armed = False
    except KeyboardInterrupt:
        pass
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
    assert gc.isenabled() and not _imp.lock_held()
signal.setitimer(signal.ITIMER_REAL, 0)
"""


@pytest.mark.skipif(not fork.can_fork(), reason="This system has no safe fork.")
def test_an_interrupt_at_any_moment_of_a_fork_leaves_the_process_as_it_was():
    done = subprocess.run([sys.executable, "-c", STORM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
