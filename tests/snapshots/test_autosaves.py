"""The agent's autosaves: what they hold, and that the kernel never notices them."""

import asyncio
import itertools
import os
import signal

import pytest

from fabric_kernel.agent.kernel.simple_cells import names_bound_by
from fabric_kernel.common.requests import chunks as chunks_requests
from fabric_kernel.common.requests import kernel as kernel_requests
from tests.snapshots.kernels import kernel
from tests.support.notebook import until

ORDERS = itertools.count(1)
MEDDLER = """
class Meddler:
    calls = 0
    def __getstate__(self):
        Meddler.calls += 1
        print("saving")
        return {}
meddler = Meddler()
"""


def step(name, **more):
    order = next(ORDERS)
    return {"id": name, "cell": order, "order": order, "disk_limit": 10**9, "keep_as": None} | more


async def until_news(sandbox, holds):
    with sandbox.link.channel(chunks_requests.autosaves) as channel:
        while not holds(news := await channel.receive_json()):
            pass
    return news


async def load_autosave(sandbox, name):
    return await sandbox.carrier.load((await sandbox.carrier.autosave_of(name))["saved"], timeout=60)


async def test_the_kernel_notices_nothing_of_its_autosaves(store, tmp_path):
    async with kernel(tmp_path, store, local=True) as sandbox:
        await sandbox.run(
            f"""{MEDDLER}
import os, signal, sqlite3, subprocess, threading
noticed = []
os.register_at_fork(before=lambda: noticed.append("fork"))
with open("lines.txt", "w") as out:
    out.writelines(f"{{n}}\\n" for n in range(50_000))
lines, log = open("lines.txt"), open("log.txt", "w")
next(lines), log.write("unflushed")
cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
local, begun, may_commit = threading.local(), threading.Event(), threading.Event()
def write():
    local.db = sqlite3.connect("shop.db")
    local.db.executescript("create table t (n); begin; insert into t values (1)")
    begun.set(), may_commit.wait(), local.db.commit()
(writer := threading.Thread(target=write)).start(), begun.wait()
""",
            step("setup"),
        )
        printed = await sandbox.run("cat.stdin.close(); cat.wait(30)", step("closed"))
        await sandbox.run("signal.signal(signal.SIGCHLD, lambda *_: noticed.append('child'));", step("last"))
        for name in ("setup", "closed", "last"):
            assert {"meddler", "lines", "log"} <= set(
                (await sandbox.carrier.autosave_of(name))["saved"]["carried"]
            )
        printed += await sandbox.run(
            """
assert (noticed, Meddler.calls, os.path.getsize("log.txt")) == ([], 0, 0)
assert os.path.exists("shop.db-journal")
assert [int(line) for line in lines] == list(range(1, 50_000))
may_commit.set(), writer.join()
assert sqlite3.connect("shop.db").execute("select n from t").fetchall() == [(1,)]
"""
        )
        assert printed == ""


@pytest.mark.parametrize("change", ["frame.insert(0, 9, 9.0)", "frame[1] = 1"], ids=["inserted", "replaced"])
async def test_a_frame_that_a_thread_has_half_changed_is_named(store, tmp_path, change):
    async with kernel(tmp_path, store, local=True) as sandbox:
        await sandbox.run(
            f"""import itertools, sys, threading, pandas as pd
def stop_at(line):
    frame, lines, stopped = pd.DataFrame([[0.0, 1.0, 2.0]]), itertools.count(), threading.Event()
    def trace(call, event, _):
        if call.f_code.co_filename.endswith("managers.py") and next(lines) == line:
            stopped.set(), threading.Event().wait()
        return trace
    def work():
        sys.settrace(trace); {change}; stopped.set()
    threading.Thread(target=work, daemon=True).start(), stopped.wait()
    return frame
globals().update({{f"frame{{line}}": stop_at(line) for line in [*range(0, 160, 2), 9999]}})""",
            step("stopped"),
        )
        saved = (await sandbox.carrier.autosave_of("stopped"))["saved"]
        await sandbox.link.call(kernel_requests.start, fresh=True)
        report = await load_autosave(sandbox, "stopped")
        carried = [name for name in report["carried"] if name.startswith("frame")]
        assert {"frame0", "frame9999"} <= set(carried)
        await sandbox.run(
            f"for frame in [{', '.join(carried)}]: assert [frame[n][0] for n in frame] == list(frame), frame"
        )
        assert {lost["reason"] for lost in saved["not_carried"] + report["not_carried"]} == {
            "it holds a DataFrame whose columns a thread is changing"
        }


async def test_quick_cells_can_each_be_had_back_even_after_a_crash(store, tmp_path):
    async with kernel(tmp_path, store, local=True) as sandbox:
        pid = int(await sandbox.run("import os, random; random.seed(1); print(os.getpid())"))
        await sandbox.run("log, lines = open('log.txt', 'a'), []")
        for number in range(20):
            await sandbox.run(f"lines.append({number}); log.write('{number % 10}')", step(f"s{number}"))
        for code in ("n = 1", "n += 1.5", "n = None"):
            await sandbox.run(code, step(code))
        await sandbox.run("lines.clear()", step("spoilt"))
        os.kill(pid, signal.SIGKILL)
        await sandbox.link.call(kernel_requests.start, fresh=True)
        await load_autosave(sandbox, "s18")
        await sandbox.run(
            "assert lines == list(range(19)) and random.random() == random.Random(1).random()\n"
            "log.write('.'); log.close(); assert open('log.txt').read() == ('0123456789' * 2)[:19] + '.'"
        )
        await load_autosave(sandbox, "n += 1.5")
        await sandbox.run("assert (n, len(lines)) == (2.5, 20)")


async def test_a_kernel_that_cant_be_copied_is_saved_in_place_with_care(store, tmp_path):
    async with kernel(tmp_path, store, local=True) as sandbox:
        await sandbox.run("import sys, types, threading; sys.modules['jax'] = types.ModuleType('jax')")
        crowd = "[__import__('types').SimpleNamespace() for _ in range(3000)]"
        await sandbox.run(f"{MEDDLER}x = 1; crowd = {crowd} + [Meddler()]", step("first"))
        news = await until_news(sandbox, lambda news: "first" in news["saved"])
        assert news["problems"] == {"left_out": "meddler, crowd"}
        await sandbox.run(
            "x = 2; stop = threading.Event()\n"
            "threading.Thread(target=lambda: stop.wait(), name='busy').start()",
            step("second"),
        )
        news = await until_news(sandbox, lambda news: "thread" in news["problems"])
        assert news["problems"]["thread"] == "busy" and "second" not in news["saved"]
        saved = (await sandbox.carrier.autosave_of("first"))["saved"]
        await sandbox.run("stop.set()")
        report = await sandbox.carrier.load(saved | {"keeps_unsaved": True}, timeout=60)
        assert report["not_carried"] == []
        await sandbox.run("assert x == 1 and type(meddler).calls == 0")


@pytest.mark.parametrize("trap", ["os._exit(1)", "threading.Event().wait()"], ids=["crash", "stall"])
async def test_a_copy_that_fails_costs_only_the_variable(store, tmp_path, trap):
    async with kernel(tmp_path, store, local=True) as sandbox:
        code = f"import os, threading\nclass Trap:\n    def __reduce__(self): {trap}\nbad, good = Trap(), 1"
        await sandbox.run(code, step("one"))
        saved = (await sandbox.carrier.autosave_of(None))["saved"]
        assert "good" in saved["carried"] and [lost["name"] for lost in saved["not_carried"]] == ["bad"]


async def test_the_last_autosave_outlives_its_sandbox_and_one_over_the_limit_is_skipped(store, tmp_path):
    async with kernel(tmp_path, store, local=False) as first:
        await first.run("import os; weights = os.urandom(3 << 20)", step("kept", keep_as="a-1"))
        digest = await first.run("print(weights[-8:].hex())")
        await first.carrier.autosave_of(None)
        await first.run("weights = os.urandom(3 << 20)", step("large", keep_as="a-1", disk_limit=1 << 20))
        assert "large" not in (await until_news(first, lambda news: "too_large" in news["problems"]))["saved"]
    async with kernel(tmp_path, store, local=False) as second:
        assert await second.carrier.recall("a-2") is None
        await second.carrier.load((await second.carrier.recall("a-1"))["saved"], timeout=60)
        assert digest == await second.run("print(weights[-8:].hex())")
        assert second.link.bytes_sent < 1 << 20


async def test_the_last_save_has_no_limit_and_outlives_the_host_that_asked(store, tmp_path):
    saving, go = tmp_path / "saving", tmp_path / "go"
    async with kernel(tmp_path, store, local=True) as sandbox:
        await sandbox.run(
            f"""import os, time
weights, kernel = os.urandom(3 << 20), os.getpid()
class Slow:
    def __reduce__(self):
        while os.getpid() == kernel and not os.path.exists({str(go)!r}):
            open({str(saving)!r}, "w").close(), time.sleep(0.01)
        return int, ()
slow = Slow()""",
            step("large", disk_limit=1 << 20),
        )
        with sandbox.link.channel(chunks_requests.save_last, even_if_saved=False):
            await asyncio.to_thread(until, saving.exists)
        await sandbox.carrier.room()  # The agent has heard of the cancel.
        go.touch()
        await sandbox.link.call(chunks_requests.save_last, even_if_saved=False)
        assert "weights" in (await sandbox.carrier.autosave_of(None))["saved"]["carried"]


@pytest.mark.parametrize(
    ("code", "bound"),
    [
        ("1 + 1", []),
        ("n += 1; print(f'{n}')", ["n"]),
        ("rows += 'a'", None),
        ("rows = 1", None),
        ("n = rows", None),
        ("n = next(n)", None),
        ("n.real", None),
        ("%time 1", None),
    ],
)
def test_a_cell_is_simple_only_if_it_can_change_no_object(code, bound):
    assert names_bound_by(code, {"n": 1, "rows": []}) == bound
