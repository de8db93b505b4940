"""A first handoff with pandas to a server that has no index, over a home connection, beside `rsync -z`."""

import os
import subprocess
import sys
import sysconfig

from benchmarks.measuring import Row, scratch, timed
from tests.support.environments import bare_python
from tests.support.far_account import visible_folder
from tests.support.notebook import Notebook
from tests.support.proxy import Proxy
from tests.support.sshd import Sshd

ROUND_TRIP, BYTES_PER_SECOND = 0.05, 5e6


def rows():
    with scratch() as folder, visible_folder() as visible:
        python = bare_python(sys.executable, visible / "bare")
        with Sshd(python=python) as host, Proxy(host.port, ROUND_TRIP / 2) as proxy:
            way = host.through(proxy)
            words = f"{way.words} --env PIP_NO_INDEX=1 --env PIP_CONFIG_FILE={os.devnull}"
            with Notebook(folder, env={"PIP_NO_INDEX": "1"}) as notebook:
                notebook.run(f"%%fabric {words}\n1")  # The server gets ipykernel first.
                proxy.rate = BYTES_PER_SECOND
                notebook.run("import pandas as pd\nframe = pd.DataFrame({'n': [1, 2]})")
                ours = timed(lambda: notebook.run(f"%fabric handoff {words} --new"))
            site = sysconfig.get_path("purelib")
            sent = [f"{site}/{path.name}" for path in host.home.glob("**/layers/*/*/lib/*/site-packages/*")]
            ssh = f"ssh -F {way.target.ssh_config} -p {proxy.port}"
            command = ["rsync", "-az", "--exclude=__pycache__", "-e", ssh, *filter(os.path.exists, sent)]
            theirs = timed(lambda: subprocess.run([*command, f"{host.user}@127.0.0.1:copy/"], check=True))
    yield Row("first handoff with pandas, no index", "rsync -z of its packages", ours, theirs, 1.3)
