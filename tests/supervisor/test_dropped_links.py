"""A real sshd behind a proxy that cuts, stalls and delays."""

import hashlib
import json
import random

import pytest

from fabric_kernel.testing.kernels import NOWHERE, assert_nothing_is_left
from tests.support.lifecycle import assert_host_is_clean, gate
from tests.support.notebook import Notebook, until


@pytest.fixture
def notebook(folder, host, proxy):
    with Notebook(folder, NOWHERE, env={"FABRIC_LINK_TIMEOUT": "3s"}) as notebook:
        sandbox = notebook.fabric(f"use {host.through(proxy).words}")["sandbox_id"]
        notebook.run("import os, time")
        yield notebook
    assert_nothing_is_left(sandbox)
    assert_host_is_clean(host)


def test_output_and_transfers_go_on_where_they_stopped(notebook, proxy, tmp_path, far_path):
    def refuse():
        proxy.refuse()
        notebook.await_text(cell, "Reconnecting")
        proxy.mend()

    def delay_then_cut():
        proxy.delay = 0.05
        proxy.cut()

    faults = (refuse, lambda: proxy.stall(new=False), delay_then_cut)
    cell = notebook.send(
        f"n = 0\nwhile not os.path.exists({str(far_path / 'enough')!r}):\n"
        "    print(f'<{n}>', flush=True); n += 1; time.sleep(0.01)\nn"
    )
    notebook.await_text(cell, "<5>")
    for fault in faults:
        connections = proxy.accepted
        fault()
        until(lambda: proxy.accepted > connections)  # noqa: B023
        seen = len(notebook.outputs(cell, lambda _: True))
        notebook.await_text(cell, f"<{seen + 100}>")
    (far_path / "enough").touch()
    outcome = notebook.finish(cell)
    assert outcome.stdout.split() == [f"<{n}>" for n in range(int(outcome.value))]
    assert "Reconnected" in outcome.stderr

    data = random.Random(0).randbytes(40 << 20)
    (tmp_path / "big.bin").write_bytes(data)
    connections, carried = proxy.accepted, proxy.bytes
    upload = notebook.send(f"%fabric upload {tmp_path / 'big.bin'}")
    until(lambda: proxy.bytes - carried > 4 << 20)
    proxy.cut()
    assert not notebook.finish(upload).error
    assert proxy.accepted > connections
    digest = notebook.value("import hashlib; hashlib.sha256(open('big.bin', 'rb').read()).hexdigest()")
    assert digest == repr(hashlib.sha256(data).hexdigest())


def test_the_interrupt_works_while_the_link_is_down_and_spares_later_cells(notebook, proxy, far_path):
    def interrupt_while_down(cell):
        notebook.await_text(cell, "Reconnecting")
        notebook.manager.interrupt_kernel()
        assert notebook.finish(cell).reply["ename"] == "KeyboardInterrupt"

    endless = notebook.send("print('begun', flush=True)\nwhile True: time.sleep(0.01)")
    notebook.await_text(endless, "begun")
    proxy.refuse()
    interrupt_while_down(endless)
    interrupt_while_down(notebook.send("never_ran = True"))
    later = notebook.send("time.sleep(0.2); 'never_ran' in globals()")
    proxy.mend()
    assert notebook.finish(later).value == "False"

    # The interrupt is for a cell that has finished by the time it arrives.
    ending = notebook.send(
        f"print('begun', flush=True)\n{gate(far_path / 'go')}open({str(far_path / 'over')!r}, 'w').close()"
    )
    notebook.await_text(ending, "begun")
    proxy.refuse()
    interrupt_while_down(ending)
    (far_path / "go").touch()
    until((far_path / "over").exists)
    later = notebook.send("time.sleep(0.2); 'spared'")
    proxy.mend()
    assert notebook.finish(later).value == "'spared'"

    proxy.refuse()
    stopping = notebook.run("%fabric stop --json")
    assert "once it can be reached" in stopping.stderr
    data = json.loads(stopping.stdout)
    assert (data["status"], data["stopped"], data["stopping"]) == ("stopping", [], [data["id"]])
    proxy.mend()
