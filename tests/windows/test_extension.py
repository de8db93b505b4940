from tests.support.notebook import Notebook


def test_a_stock_kernel_hands_off_is_interrupted_and_comes_back(folder, linux):
    with Notebook(folder, stock=True) as notebook:
        notebook.manager.kernel_spec.interrupt_mode = "signal"  # As ipykernel's own: a Win32 event.
        notebook.run("%load_ext fabric_kernel")
        notebook.run("import os, sys, time; from pathlib import Path; path = Path('a/b'); home = os.getpid()")
        for target, platform in (("subprocess", "win32"), (linux, "linux")):
            notebook.run(f"%fabric handoff {target}")
            assert notebook.value("sys.platform, os.getpid() == home") == repr((platform, False))
            request = notebook.send("print('waiting', flush=True); time.sleep(600)")
            notebook.await_text(request, "waiting")
            notebook.manager.interrupt_kernel()
            assert notebook.finish(request).reply["ename"] == "KeyboardInterrupt"
        notebook.run("path /= 'c'")
        notebook.run("%fabric handoff host --trust")
        assert notebook.value("path, os.getpid() == home") == "(WindowsPath('a/b/c'), True)"
