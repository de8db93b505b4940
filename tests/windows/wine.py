"""Runs on Linux: starts an SSH server, and then this folder's tests in a Windows CPython under Wine."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.needs import CACHE
from tests.support.sshd import Sshd

CHECKOUT = Path(__file__).parents[2]
PYTHON = CACHE / "windows" / "python"
WINE = {
    "WINEPREFIX": str(CACHE / "windows" / "prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "winedbg.exe=d",
    "LANG": "C.UTF-8",
    "HOME": str(Path.home()),
    "PATH": os.defpath,
}


def main(arguments):
    package = PYTHON / "Lib" / "site-packages" / "fabric_kernel"
    package.unlink(missing_ok=True)
    package.symlink_to(CHECKOUT / "fabric_kernel")
    with Sshd() as host:
        config = host.folder / "windows_config"
        config.write_text(Path(host.target.ssh_config).read_text().replace('"/', '"Z:/'))
        pytest = ["-m", "pytest", "--confcutdir=tests/windows", "-o", "testpaths=tests/windows"]
        # Under Wine, Python can't start with a file that Linux opened as its output.
        tests = subprocess.Popen(
            ["wine", PYTHON / "python.exe", "-u", *pytest, "-p", "no:cacheprovider", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=CHECKOUT,
            env=WINE | {"LINUX_TARGET": f"{host.target.label} --ssh-config Z:{config}"},
        )
        with subprocess.Popen(["cat"], stdin=tests.stdout):
            try:
                return tests.wait()
            finally:
                subprocess.run(["wineserver", "--kill"], env=WINE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
