"""`prepare`: the handoff uses the sandbox and sends only the rest, and one that is not used ends."""

import asyncio

from fabric_kernel.config.target import Target
from fabric_kernel.providers.subprocess import SubprocessProvider
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.supervisor import moves
from fabric_kernel.testing.kernels import assert_nothing_is_left
from tests.support import steps
from tests.support.clock import ManualClock
from tests.support.notebook import Notebook, until

OTHER = Target("subprocess", ttl=1e6)


def test_a_handoff_after_prepare_sends_only_what_changed(folder, host):
    def megabytes_there():
        return sum(pack.stat().st_size for pack in host.home.glob(".cache/*/chunks/*.pack")) // 10**6

    (folder / "data.txt").write_text("first")
    with Notebook(folder, "subprocess") as notebook:
        notebook.run("import os; early = bytearray(os.urandom(4_000_000))")
        prepared = notebook.fabric(f"prepare {host.words}")
        assert set(notebook.fabric("status")) - set(prepared) <= {"previous_state", "usage"}
        notebook.run("late = os.urandom(4_000_000)")
        until(lambda: megabytes_there() >= 8)
        assert notebook.fabric(f"prepare {host.words} --wait")["sandbox_id"] == prepared["sandbox_id"]
        assert notebook.fabric("status")["provider"] == "subprocess"
        tail = notebook.value("early[0] = 7; open('data.txt', 'w').write('second'); late[-8:]")
        moved = notebook.fabric(f"handoff {host.target.label}")
        assert moved["sandbox_id"] == prepared["sandbox_id"] and moved["bytes_sent"] < 1_000_000
        assert notebook.value("early[0], open('data.txt').read(), late[-8:]") == f"(7, 'second', {tail})"
        notebook.run("early[:200_000] = os.urandom(200_000)")
        assert 0 < notebook.fabric("handoff subprocess")["bytes_sent"] < 1_000_000


async def test_a_prepared_sandbox_ends_when_unused_and_a_handoff_survives_its_loss(folder, monkeypatch):
    clock = ManualClock()
    supervisor = steps.new_supervisor(folder, clock)
    try:
        await moves.use(supervisor, Target("subprocess"))
        await steps.run(supervisor, "x = 1")
        monkeypatch.setattr(SubprocessProvider, "billed", True)
        unused = supervisor.prepare(OTHER, trust=False)
        await unused.begin(wait=True)
        await clock.run_until(lambda: unused.sandbox.phase is Phase.STOPPED, step=60)
        assert supervisor.frontend.said("without a handoff")

        lost = supervisor.prepare(OTHER, trust=False)
        await lost.begin(wait=True)
        await lost.sandbox.end(Reason.DISCARD)
        await steps.hand_off(supervisor, OTHER)
        assert supervisor.sandbox.id != lost.id and await steps.run(supervisor, "print(x)") == "1\n"
        await supervisor.prepare(OTHER, trust=False).begin(wait=False)
    finally:
        await supervisor.close()
    await asyncio.to_thread(assert_nothing_is_left)
