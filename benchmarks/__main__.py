"""`python -m benchmarks [GROUP]...` prints a table, and fails if a target is missed."""

import compileall
import importlib
import sys
from pathlib import Path

from benchmarks.measuring import HEADING

GROUPS = (
    "cells",
    "state",
    "remote",
    "frame",
    "text_file",
    "project",
    "large_files",
    "packages",
    "scaling",
    "cluster",
    "jobs",
    "proxy",
)


def main():
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from {', '.join(GROUPS)}.")
    # As installing the wheel would.
    compileall.compile_dir(Path(__file__).parents[1] / "fabric_kernel", quiet=1)
    print(HEADING)
    missed = False
    for group in sys.argv[1:] or GROUPS:
        for row in importlib.import_module(f"benchmarks.{group}").rows():
            print(row, flush=True)
            missed |= row.missed
    sys.exit(missed)


if __name__ == "__main__":
    main()
