"""`smolvm machine`, from the flags in its source. The error texts are guesses."""

import json
import sys

from tests.support.standins.programs import Parser, Program


def _parse():
    parser = Parser(prog="smolvm")
    verbs = parser.add_subparsers().add_parser("machine").add_subparsers(dest="verb", required=True)
    create = verbs.add_parser("create").flags(
        switches=["--net"], values=["--name", "--image"], lists=["--label", "--allow-host", "--allow-cidr"]
    )
    create.add_argument("--cpus", type=int)
    create.add_argument("--mem", type=int)
    verbs.add_parser("start").flags(values=["--name"])
    verbs.add_parser("exec").flags(switches=["-i", "-t"], values=["--name"]).add_argument("argv", nargs="+")
    verbs.add_parser("ls").flags(switches=["--json"])
    verbs.add_parser("delete").flags(switches=["--force"], values=["--name"])
    return parser.parse_args()


def main():
    program, given = Program(), _parse()
    if given.verb == "ls":
        rows = [{key: vm[key] for key in ("name", "state", "labels")} for vm in program.records().values()]
        return print(json.dumps(rows))
    if given.verb == "create":
        labels = dict(label.split("=", 1) for label in given.label)
        return program.update(given.name, **vars(given), labels=labels, state="created")
    record = program.record(given.name, f"Error: vm not found: {given.name}")
    match given.verb:
        case "start":
            if complaint := program.get("complaint"):
                sys.exit(complaint)
            program.update(given.name, state="running")
        case "delete":
            program.delete(given.name)
        case "exec":
            if record["state"] != "running":
                sys.exit(f"Error: machine '{given.name}' is not running")
            program.execute(given.name, given.argv)
