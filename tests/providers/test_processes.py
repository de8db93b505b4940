import asyncio
import os

from fabric_kernel.providers.processes import LocalProcess


async def test_closing_a_process_that_has_just_ended_keeps_its_exit_code(caplog, monkeypatch):
    waitpid, loop = os.waitpid, asyncio.get_running_loop()
    closing = asyncio.Event()

    def late(pid, options):
        if not options and asyncio._get_running_loop() is None:  # The watcher's thread, before Python 3.12.
            asyncio.run_coroutine_threadsafe(closing.wait(), loop).result()
        return waitpid(pid, options)

    monkeypatch.setattr(os, "waitpid", late)
    process = await LocalProcess.start(["sh", "-c", "exit 3"])
    os.waitid(os.P_PID, process._child.pid, os.WEXITED | os.WNOWAIT)
    closing.set()
    await process.close()
    assert await process.wait() == 3 and not caplog.records


async def test_closing_waits_for_no_pipe_that_a_background_process_holds():
    script = "exec 3<&0; sleep 600 <&3 & echo $!; wait"
    process = await LocalProcess.start(["sh", "-c", script])
    holder = int(await process.read())
    try:
        writing = asyncio.create_task(process.write(bytes(1 << 20)))
        await asyncio.sleep(0)
        async with asyncio.timeout(30):
            await process.close()
            await process.close()
            await asyncio.gather(writing, return_exceptions=True)
        assert await process.wait() == -9
    finally:
        os.kill(holder, 9)
