"""The extension in terminal IPython, typed at through a pty."""

import os
import sys

import pexpect
import psutil

from fabric_kernel.sandbox.lifetime.record import all_records
from tests.support.notebook import WAIT, until


def test_a_session_at_the_terminal(folder, tmp_path):
    env = {
        **os.environ,
        "IPYTHONDIR": str(tmp_path / "ipython"),
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
    }
    options = ["--colors=nocolor", "--no-banner", "--TerminalInteractiveShell.autosuggestions_provider=None"]
    terminal = pexpect.spawn(
        sys.executable, ["-m", "IPython", *options], cwd=folder, env=env, timeout=WAIT, encoding="utf-8"
    )
    numbers = iter(range(1, 100))

    def enter(text, *expected):
        terminal.expect(rf"In \[(\x1b\[[0-9;]*m)*{next(numbers)}\b")
        terminal.send(text + "\r")
        for pattern in expected:
            terminal.expect(pattern)

    with terminal:
        enter("%load_ext fabric_kernel")
        enter("import os, time; host = os.getpid()")
        enter("%fabric handoff subprocess", "Cells now run on subprocess")
        enter("there_only = os.getpid(); there_only != host", r"Out\[.*4.*True")
        enter("print('pid', there_only)", r"pid (\d+)")
        sandbox = int(terminal.match[1])
        # On a busy machine, Jedi's first answer would take longer than Tab waits.
        enter("import jedi; _ = jedi.Interpreter('o', [globals()]).complete()")
        enter("1 / 0", "ZeroDivisionError.*division by zero")
        enter("name = input('who' + '? ')", r"who\? ")
        terminal.sendline("Ada")
        enter("print(name.upper(), flush=True); time.sleep(99)", "ADA")
        terminal.sendintr()
        terminal.expect("KeyboardInterrupt")
        terminal.expect(rf"In \[(\x1b\[[0-9;]*m)*{next(numbers)}\b")
        terminal.send("there_o\t")
        terminal.expect("nly")
        terminal.send(" * 0 - 77\r")
        terminal.expect("-77")
        enter("%fabric handoff host", "Cells now run on host")
        until(lambda: not psutil.pid_exists(sandbox))
        enter("print(name * 2, os.getpid() == host)", "AdaAda True")
        enter("%fabric use subprocess", "Cells now run on subprocess")
        enter("exit", pexpect.EOF)
        assert "Traceback" not in terminal.before
    assert terminal.exitstatus == 0
    until(lambda: not all_records())
