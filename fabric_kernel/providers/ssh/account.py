"""What a new sandbox must know of the account that it runs in: a folder that works, and logind's rules."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Awaitable, Callable, Sequence

from fabric_kernel.errors import TransientError, UsageError
from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.ssh.shell import printable
from fabric_kernel.reporter import Reporter

Spawn = Callable[[Sequence[str]], Awaitable[Process]]
Facts = dict[str, str]

_ANSWER_SECONDS = 120
_MOST_BYTES = 1 << 16

# $1 is the user's --home. The other arguments are fallbacks, each the inside of a double-quoted word.
# A folder in use is kept until it is nearly full, so that what is installed there is not left behind.
FIND_HOME = r"""
fault() {
    probe=$1/.probe$$ need=1000000
    [ -d "$1/agent" ] || [ "$2" ] && need=50000
    if ! (umask 77; mkdir -p "$1" && [ -O "$1" ] && echo >"$probe"); then
        echo "can't be written to"
    elif chmod +x "$probe" && [ ! -x "$probe" ]; then
        echo "is mounted noexec"
    else
        df -Pk "$1" | {
            read -r _; read -r _ _ _ free _
            [ "$free" -lt $need ] && echo "has only $((free / 1000)) MB free"
        }
    fi
    rm -f "$probe"
}
case $1 in
    "") first=${XDG_CACHE_HOME:-$HOME/.cache}/fabric-kernel;;
    /*) first=$1;;
    *) first=$HOME/${1#"~/"};;
esac
problem=$(fault "$first" "$1")
printf 'first=%s\nproblem=%s\n' "$first" "$problem"
if [ "$problem" ] && [ ! "$1" ]; then
    shift
    for word; do
        eval "other=\"$word\""
        [ "$other" ] && [ -d "${other%/*}" ] && [ ! "$(fault "$other")" ] && echo "other=$other" && break
    done
fi
"""
SHARED_FALLBACKS = ("${SCRATCH:+$SCRATCH/fabric-kernel}", "/scratch/${USER:-none}/fabric-kernel")
"""Folders that every node of a cluster usually sees."""
OWN_DISK_FALLBACKS = ("/var/tmp/fabric-kernel-$(id -u)", "/tmp/fabric-kernel-$(id -u)")

# Without a session's id, `show-session` prints logind's own settings.
ASK_LOGIND = r"""
if [ "$XDG_SESSION_ID" ] && command -v loginctl >/dev/null; then
    settings=$(loginctl show-session; loginctl show-user "$(id -u)" -p Linger)
    echo "$settings"
    case $settings in
        *KillUserProcesses=yes*) systemd-run --user --scope --quiet true && echo scopes=yes;;
    esac
fi
"""


async def ask(spawn: Spawn, script: str, *arguments: str) -> Facts:
    """Run a script that prints `NAME=VALUE` lines."""
    process = await spawn(
        ["sh", "-c", f"exec </dev/null 2>/dev/null\n{script}\necho ended=yes", "sh", *arguments]
    )
    printed = b""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            while len(printed) < _MOST_BYTES and (piece := await process.read()):
                printed += piece
    except TimeoutError:
        raise TransientError("The host does not answer. Check that its file systems are up.") from None
    finally:
        await process.close()
    facts = dict(line.partition("=")[::2] for line in printed.decode(errors="replace").splitlines())
    if "ended" not in facts:
        raise TransientError("The connection to the host closed. Check the network.")
    return facts


def chosen_home(facts: Facts, wanted: str | None, host: str, reporter: Reporter) -> str | None:
    """`Machine.home`, from what `FIND_HOME` printed. None stands for the usual folder."""
    first, problem = facts.get("first", ""), printable(facts.get("problem", ""))
    trouble = f"On {host}, {printable(first)} {problem}"
    if wanted and problem:
        raise UsageError(f"{trouble}. Name another folder with --home.")
    if other := facts.get("other"):
        reporter.notice(f"{trouble}, so Fabric uses {printable(other)}. --home PATH names another folder.")
    elif problem:
        reporter.notice(f"{trouble}. If packages fail to install or load, name a folder with --home PATH.")
    return first if wanted else other


def logout_warning(facts: Facts, host: str) -> str | None:
    """What logind does when the connection drops, from what `ASK_LOGIND` printed."""
    lingers, fix = facts.get("Linger") == "yes", "Run `loginctl enable-linger` there to prevent that."
    if facts.get("KillUserProcesses") == "yes" and not (lingers and "scopes" in facts):
        fix = "Ask its owner to exempt you from KillUserProcesses." if lingers else fix
        return f"{host} ends your processes at logout, so a dropped connection ends the sandbox. {fix}"
    if facts.get("RemoveIPC") == "yes" and not lingers:
        return (
            f"{host} deletes your shared memory at logout, so a dropped connection can crash worker "
            f"processes, such as a DataLoader's. {fix}"
        )
    return None


def in_own_scope(argv: Sequence[str]) -> list[str]:
    """`argv` outside the login's session, whose processes logind ends."""
    # Some versions of systemd-run expand each `$` in their arguments, so the command goes in a variable.
    command = f"FABRIC_COMMAND=unset FABRIC_COMMAND; exec {shlex.join(argv)}"
    scope = ["systemd-run", "--user", "--scope", "--quiet"]
    return ["env", command, *scope, "sh", "-c", 'eval "`printenv FABRIC_COMMAND`"']
