"""A script for any Python: runs jobs, each in a fork of a real IPython shell that has run no cell.

It reads one JSON job a line, and answers each with a line. A job is a workspace, a store, and steps.
"""

import contextlib
import gc
import hashlib
import importlib
import io
import json
import os
import resource
import signal
import sys
import traceback
from pathlib import Path

CHUNK = 256 * 1024


class Store:
    def __init__(self, folder):
        self.folder, self.new_bytes = Path(folder), 0

    def put(self, data):
        addresses = []
        for start in range(0, len(data), CHUNK):
            chunk = data[start : start + CHUNK]
            addresses.append(hashlib.sha1(chunk).hexdigest())
            if not (path := self.folder / addresses[-1]).exists():
                self.new_bytes += path.write_bytes(chunk)
        return addresses

    def read_into(self, chunks, buffer):
        assert set(chunks) <= self.listed, "a chunk is missing from the saved list"
        for number, address in enumerate(chunks):
            buffer[number * CHUNK : (number + 1) * CHUNK] = (self.folder / address).read_bytes()


def run_step(shell, store, step, job):
    from fabric_kernel.common import state

    if step["do"] == "track":
        return state.track(shell, job["workspace"], step.get("secret_names", []))
    if step["do"] == "cell":
        result = shell.run_cell(step["text"], store_history=step.get("store_history", True))
        error = result.error_before_exec or result.error_in_exec
        if bool(error) != ("# expected-error" in step["text"]):
            raise error or AssertionError("the cell was expected to fail")
        return None
    if step["do"] == "prefer subgraphs":
        from fabric_kernel.common.state import writer
        from fabric_kernel.common.state.subgraphs import memo, packing

        writer.MANY_OBJECTS = packing.MIN_OBJECTS = packing.MIN_INSIDE_PER_OUTSIDE = memo.WORTH_READING = 0
        writer.MAX_SUBGRAPHS = 1000
        return None
    if step["do"] == "save":
        store.new_bytes = 0
        store.last = json.loads(json.dumps(state.save(shell, store, step.get("names"))))
        store.saves.append(store.last)
        return store.last | {"new_bytes": store.new_bytes}
    saved = step["saved"] if isinstance(step["saved"], dict) else store.saves[step["saved"]]
    store.listed, announced = set(saved["chunks"]), []
    report = state.load(shell, saved, store, replace=step.get("replace", True), on_variable=announced.append)
    store.reports += [f"{lost['name']}: {lost['reason']}" for lost in report["not_carried"]]
    return report | {"announced": announced}


def run_job(shell, job):
    signal.alarm(120)
    # A save that runs away fails its test, and not the machine.
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    os.chdir(job["workspace"])
    os.environ.update(job["environment"])
    shell.store = store = Store(job["store"])
    store.saves, store.reports = [], []
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            return {"results": [run_step(shell, store, step, job) for step in job["steps"]]}
        except BaseException:
            return {"error": f"{traceback.format_exc(-3)}Lost: {store.reports}"}


def main():
    sys.path[0] = str(Path(__file__).parents[3])
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ipykernel.compiler import XCachingCompiler
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    importlib.import_module("fabric_kernel.common.state.loader")
    sys.path[0] = ""
    # A fork would otherwise copy most of the memory, only to look for garbage in it.
    gc.disable()
    for name in sys.argv[1:]:
        importlib.import_module(name)
    InteractiveShell.enable_gui = lambda self, gui=None: None
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, compiler_class=XCachingCompiler, colors="nocolor")
    for line in sys.stdin:
        if not (child := os.fork()):
            print(json.dumps(run_job(shell, json.loads(line))), file=answers, flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps({"error": f"Python crashed with status {status}"}), file=answers, flush=True)


if __name__ == "__main__":
    main()
