"""The start of a job with small inputs, beside a plain `%%fabric` cell on a new sandbox."""

import json

from benchmarks.measuring import Row, in_turns, scratch, timed
from tests.support.notebook import Notebook
from tests.support.proxy import Proxy
from tests.support.sshd import Sshd

ROUND_TRIP = 0.05
CELL = "total = sum(numbers)"


def _times(notebook, target):
    """Each is timed until the notebook is free. Its sandbox has ended before the next begins."""

    def job():
        seconds = timed(lambda: notebook.run(f"%%fabric {target} --background timed\n{CELL}"))
        notebook.run("%fabric wait timed")
        return seconds

    def plain():
        outcomes = []
        seconds = timed(lambda: outcomes.append(notebook.run(f"%%fabric {target} --json\n{CELL}")))
        notebook.run(f"%fabric stop {json.loads(outcomes[0].stdout)['sandbox_id']}")
        return seconds

    plain()  # The machine gets the agent and the packages once.
    return in_turns(7, job, plain)


def rows():
    with scratch() as folder, Sshd() as host, Proxy(host.port, ROUND_TRIP / 2) as proxy:  # noqa: SIM117
        with Notebook(folder, "subprocess") as notebook:
            notebook.run("numbers = list(range(1000))")
            for where, target in (("subprocess", "subprocess"), ("ssh, 50 ms", host.through(proxy).words)):
                work = f"start of a job with small inputs, {where}"
                yield Row(work, "%%fabric on a new sandbox", *_times(notebook, target), 1.2)
