"""Answers `python -m pip` and `python -m uv` where they are missing, each with the other if need be.

A layer holds this file under both names, at the very end of its import path.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from typing import NoReturn


def _become(argv: list[str]) -> NoReturn:
    if sys.platform == "win32":  # There `execv` ends this process at once, and splits words with spaces.
        sys.exit(subprocess.call(argv))
    os.execv(argv[0], argv)


def _run_pip(arguments: list[str]) -> NoReturn:
    with open(os.path.join(os.path.dirname(__file__), "pip-wheel"), encoding="utf-8") as file:
        wheel = file.read()
    if os.path.isfile(wheel):
        shutil.unpack_archive(wheel, sysconfig.get_path("purelib"), "zip")
        _become([sys.executable, "-m", "pip", *arguments])
    if uv := shutil.which("uv"):
        _become([uv, "pip", *(word for word in arguments if word not in ("-y", "--yes"))])
    sys.exit("This Python has no pip, and Fabric could not get one. Install pip or uv on this machine.")


def _run_uv(arguments: list[str]) -> NoReturn:
    if uv := shutil.which("uv"):
        _become([uv, *arguments])
    if arguments[:1] != ["pip"]:
        sys.exit("uv is not installed here. Install it with `%pip install uv`.")
    unasked = ["--yes"] if arguments[1:2] == ["uninstall"] else []
    _become([sys.executable, "-m", *arguments, *unasked])


if __name__ == "__main__":
    os.environ["VIRTUAL_ENV"] = sys.prefix
    (_run_uv if os.path.basename(__file__) == "uv.py" else _run_pip)(sys.argv[1:])
elif __name__ in ("pip", "uv"):
    raise ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)
