"""Docker's `sbx`, from its command reference. The reference has no error texts, so those are guesses."""

import argparse
import json
import re
import sys
import time

from tests.support.standins.programs import Parser, Program

UNKNOWN_TEMPLATE = "no-such-template"
_CEILING = 24 * 3600


def _parse():
    parser = Parser(prog="sbx").flags(switches=["--cloud"])
    verbs = parser.add_subparsers(dest="verb", required=True)
    create = verbs.add_parser("create").flags(
        values=["--name", "--template", "--memory", "--ttl"], lists=["--allow-network", "--deny-network"]
    )
    create.add_argument("--on-timeout", choices=["stop", "delete"])
    create.add_argument("--cpus", type=int)
    create.add_argument("--skills", choices=["off", "readonly", "readwrite"])
    create.add_argument("agent", choices=["shell"])
    verbs.add_parser("run").flags(switches=["-d"], values=["--name"])
    execute = verbs.add_parser("exec").flags(switches=["-i", "-t"])
    execute.add_argument("name")
    execute.add_argument("command", nargs=argparse.REMAINDER)
    verbs.add_parser("ls").flags(switches=["--json"])
    verbs.add_parser("rm").flags(switches=["--force"]).add_argument("name")
    ttl = verbs.add_parser("ttl").flags(switches=["--json"])
    ttl.add_argument("more", nargs="?")
    ttl.add_argument("name")
    allow = verbs.add_parser("policy").add_subparsers().add_parser("allow").add_subparsers()
    network = allow.add_parser("network")
    network.add_argument("--sandbox", dest="name", required=True)
    network.add_argument("resources")
    return parser.parse_args()


def _seconds(duration):
    return int(re.fullmatch(r"\+?([1-9][0-9]*)s", duration)[1])


def _create(program, given):
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9-]+", given.name) or given.name in program.records():
        sys.exit(f"ERROR: invalid or taken name {given.name}")
    if (given.ttl or given.allow_network) and not given.cloud:
        sys.exit("ERROR: --ttl and --allow-network need --cloud")
    if given.template == UNKNOWN_TEMPLATE:
        sys.exit(f"ERROR: template {given.template} not found")
    if given.on_timeout == "stop" and program.get("cannot_resume"):
        sys.exit("ERROR: stopping is not enabled for this account")
    now = time.time()
    expires = now + _seconds(given.ttl) if given.ttl else None
    program.update(given.name, **vars(given), status="running", created=now, expires=expires)
    if program.get("lose_reply"):
        program.set("lose_reply", False)
        sys.exit("ERROR: 502 Bad Gateway")


def _ttl(program, given, record):
    ceiling = record["created"] + _CEILING
    if given.more is None:
        left = {"expires_in_seconds": record["expires"], "max_remaining_seconds": ceiling}
        print(json.dumps({key: int(moment - time.time()) for key, moment in left.items()}))
    elif (expires := record["expires"] + _seconds(given.more)) > ceiling + 5:
        sys.exit("ERROR: past the ceiling of 24h from creation")
    else:
        program.update(given.name, expires=expires)


def main():
    program, given = Program(), _parse()
    if complaint := program.get("complaint"):
        sys.exit(complaint)
    visible = {name: record for name, record in program.records().items() if record["cloud"] == given.cloud}
    if given.verb == "create":
        return _create(program, given)
    if given.verb == "ls":
        rows = [{"name": name, "status": record["status"]} for name, record in visible.items()]
        return print(json.dumps({"sandboxes": rows} if program.get("old_format") else rows))
    record = visible.get(given.name) or sys.exit(f"ERROR: sandbox '{given.name}' not found")
    match given.verb:
        case "run":
            program.update(given.name, detached=given.d)
        case "policy":
            program.update(given.name, allow_network=given.resources.split(","))
        case "ttl":
            _ttl(program, given, record)
        case "rm":
            program.delete(given.name)
        case "exec":
            if record["status"] != "running":
                program.update(given.name, status="running")
            program.execute(given.name, given.command)
