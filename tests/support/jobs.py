"""What the tests of jobs share."""

import contextlib
import json
import subprocess
import sys

import psutil

from fabric_kernel.jobs.record import find_job
from fabric_kernel.sandbox.lifetime.record import all_records
from tests.support.lifecycle import gate
from tests.support.notebook import WAIT, Notebook, until


def start(notebook, line, code):
    return json.loads(notebook.run(f"%%fabric {line} --json\n{code}").stdout)


def in_terminal(folder, *words):
    command = [sys.executable, "-m", "fabric_kernel", *words]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=WAIT, check=True
    ).stdout


def watchdogs_of(job):
    return [each for each in psutil.process_iter(["cmdline"]) if job.key in (each.info["cmdline"] or ())]


def switch_off(notebook, *names):
    """As when the laptop's battery dies: the kernel is killed, and the watchdogs of these jobs first."""
    for name in names:
        for process in until(lambda name=name: watchdogs_of(find_job(notebook.folder, name))):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    notebook.process.kill()


def fit(go):
    return (
        f"for n in range(3): print(n, flush=True)\n{gate(go)}"
        "display({'image/png': 'iVBO', 'text/plain': 'a chart'}, raw=True); print('end')\n"
        "open('weights', 'w').write('w'); model = {'rate': rate}"
    )


def assert_all_is_there(folder):
    with Notebook(folder, "subprocess") as notebook:
        waited = notebook.run("%fabric wait fit")
        assert waited.stdout == "0\n1\n2\nend\n" and waited.of("display_data")
        assert [each["image/png"] for each in notebook.fabric("logs fit")["results"]] == ["iVBO"]
        assert (notebook.value("model"), (folder / "weights").read_text()) == ("{'rate': 2}", "w")
    until(lambda: not all_records())


def leave_overnight(folder, target, go):
    """Starts the job `fit`, which waits for the file `go`, and switches the laptop off."""
    for name in ("train.py", "old.csv", "scores.txt", "draft.txt"):
        (folder / name).write_text("evening")
    with Notebook(folder, "subprocess") as notebook:
        notebook.run("rate, noise = 2, __import__('random').Random(0).randbytes(300_000)")
        code = f"{fit(go)}\nopen('scores.txt', 'w').write('by the job'); same = noise\n!rm draft.txt"
        job = start(notebook, f"{target} --background fit -o model -o same", code)
        switch_off(notebook, "fit")
    return job


def assert_the_morning_has_all(folder, untouched=()):
    """What the user changed meanwhile stays, and no file counts as changed on both sides."""
    if (folder / "train.py").read_text() != "morning":
        (folder / "train.py").write_text("morning")
    (folder / "old.csv").unlink()
    assert_all_is_there(folder)
    files = {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}
    assert files == {"train.py": "morning", "scores.txt": "by the job", "weights": "w", **dict(untouched)}
