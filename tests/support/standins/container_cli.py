"""Apple's `container`, from its command reference. The tests' private Docker does the work."""

import argparse
import json
import os
import re
import subprocess
import sys

from tests.support.standins.programs import Parser, Program

_STOPPED = """\
Error: interrupted: "XPC connection error: Connection invalid"
Ensure container system service has been started with `container system start`."""


def _parse():
    parser = Parser(prog="container")
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("system").add_argument("action", choices=["status"])
    image = verbs.add_parser("image")
    image.add_argument("action", choices=["inspect", "pull"])
    image.add_argument("name")
    run = verbs.add_parser("run").flags(
        switches=["--detach", "--init"],
        values=["--name", "--entrypoint", "--user", "--memory", "--workdir", "--network"],
        lists=["--env", "--label", "--cap-add", "--cap-drop", "--volume"],
    )
    run.add_argument("--cpus", type=int)
    execute = verbs.add_parser("exec").flags(switches=["--interactive", "--tty"], lists=["--env"])
    for verb in (run, execute):
        verb.add_argument("name_and_command", nargs=argparse.REMAINDER)
    verbs.add_parser("build").flags(values=["--tag", "--progress"]).add_argument("folder")
    verbs.add_parser("ls").flags(switches=["--all"]).add_argument("--format", choices=["json"], required=True)
    verbs.add_parser("rm").flags(switches=["--force"]).add_argument("name")
    return parser.parse_args()


def _docker(*arguments):
    return subprocess.run(["docker", *arguments], capture_output=True, text=True).stdout


def _containers(old_format):
    for row in map(json.loads, _docker("ps", "--all", "--format={{json .}}").splitlines()):
        labels = dict(pair.split("=", 1) for pair in row["Labels"].split(",") if "=" in pair)
        entry = {"configuration": {"id": row["Names"], "labels": labels}}
        state = "running" if row["State"] == "running" else "stopped"
        yield entry | ({"status": state} if old_format else {"id": row["Names"], "status": {"state": state}})


def main():
    program, given = Program(), _parse()
    if program.get("stopped"):
        sys.exit(_STOPPED)
    match given.verb, getattr(given, "action", None):
        case "system", _:
            print("apiserver is running")
        case "ls", _:
            print(json.dumps([*_containers(program.get("old_format"))]))
        case "image", "inspect":
            digest = _docker("image", "inspect", "--format={{.Id}}", given.name).strip()
            if not digest:
                sys.exit(f'Error: notFound: "Image with reference {given.name}"')
            print(json.dumps([{"name": given.name, "index": {"digest": digest}}]))
        case "rm", _:
            if not _docker("rm", "--force", given.name):
                sys.exit(f'Error: notFound: "container with ID {given.name} not found"')
        case "build", _:
            os.execvp("docker", ["docker", "build", "--force-rm", f"--tag={given.tag}", given.folder])
        case _:
            if given.verb == "run" and not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{1,62}", given.name):
                sys.exit(f"Error: invalid container ID {given.name}")
            os.execvp("docker", ["docker", *sys.argv[1:]])
