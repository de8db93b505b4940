"""Notebook states that must survive a move: run `setup`, move, then pass `check` with exactly `lost` named.

A setup cell marked `# expected-error` raises. Our own cases are text, in which `=== NAME` starts a case,
with `needs=a,b` and `lost=x,y` after it; `---` starts another cell; and `--- check` starts the check.
"""

import json
from pathlib import Path

CASES = Path(__file__).parent.parent / "common" / "state" / "cases"


def _parse(text):
    header, _, body = text.partition("\n")
    name, *options = header.split()
    lists = {key: value.split(",") for key, value in (option.split("=") for option in options)}
    setup, check = body.split("\n--- check\n")
    return {
        "name": name,
        "needs": lists.get("needs", []),
        "setup": setup.split("\n---\n"),
        "check": check.strip(),
        "expect": "named" if "lost" in lists else "carried",
        "lost": lists.get("lost", []),
    }


def all_cases():
    cases = json.loads((CASES / "given.json").read_text(encoding="utf-8"))
    for path in sorted(CASES.glob("*.txt")):
        cases += map(_parse, f"\n{path.read_text(encoding='utf-8')}".split("\n=== ")[1:])
    return cases
