"""`{name}` and `$name` in paths, snapshot names and shell commands.

The values come from the sandbox, so they are only ever text, and a host path made of them is checked.
"""

from __future__ import annotations

import glob
import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from fabric_kernel.commands.spec import Argument, Call, Command, Flag
from fabric_kernel.common.files.rules import SECRET, Rules
from fabric_kernel.errors import UsageError

_NAME = r"[^\W\d]\w*"
_IN_WORD = re.compile(rf"\{{\{{|\}}\}}|\$\$|\{{({_NAME})\}}|\$({_NAME})")
_IN_SHELL = re.compile(rf"""\\.|["']|\$\{{|\{{({_NAME})\}}|\$({_NAME})""", re.DOTALL)
# IPython would work these out, and as plain text each run would silently get the same name.
_EXPRESSION = re.compile(rf"\{{{_NAME}[.\[(:!+*/ ][^{{}}]*\}}")
_EXPANDING = ("snapshot", "host-path", "sandbox-path", "shell")


async def expand(command: Command, call: Call) -> None:
    parts: list[Argument | Flag] = [*command.arguments, *command.flags]
    kinds = {each.name: each.kind for each in parts if each.kind in _EXPANDING}
    texts = [text for name in kinds for text in call.values.get(name, ())]
    names = {match[1] or match[2] for text in texts for match in _IN_SHELL.finditer(text)}
    names |= {match[1] or match[2] for text in texts for match in _IN_WORD.finditer(text)}
    names.discard(None)
    values = (await (await call.supervisor.ready()).look_up(sorted(names))).values if names else {}
    sandbox = call.supervisor.sandbox if names else None
    is_cmd = sys.platform == "win32" and sandbox and sandbox.target.provider == "subprocess"
    expand_command = _expand_for_cmd if is_cmd else expand_shell
    for name, kind in kinds.items():
        for index, text in enumerate(call.values.get(name, ())):
            expanded = expand_command(text, values) if kind == "shell" else expand_word(text, values)
            if any(variable in values for match in _IN_WORD.finditer(text) for variable in match.groups()):
                call.expanded.add(name)
                if kind == "host-path":
                    check_host_path(call, expanded)
            if "\0" in expanded or not expanded:
                raise UsageError(f"{text} expands to nothing, or to text with a NUL. Check the variable.")
            call.values[name][index] = expanded


def expand_word(word: str, values: Mapping[str, str]) -> str:
    if expression := _EXPRESSION.search(word.replace("{{", "")):
        raise UsageError(
            f"{expression[0][:80]} is not a variable's name. Assign it to one, or write {{{{ for a brace."
        )

    def replace(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name is None:
            return match[0][0]
        if match[1] and name not in values:
            raise UsageError(f"There is no variable '{name}'. Define it, or write {{{{{name}}}}} for braces.")
        return values.get(name, match[0])

    return _IN_WORD.sub(replace, word)


def expand_shell(command: str, values: Mapping[str, str]) -> str:
    """A value stays one piece of text inside or outside quotes. Other names are left to the shell."""
    quote, pieces, at = "", [], 0
    while match := _IN_SHELL.search(command, at):
        token, name = match[0], match[1] or match[2]
        if quote == "'" and token[0] == "\\":
            token = "\\"
        pieces.append(command[at : match.start()])
        at = match.start() + len(token)
        if token in ("'", '"') and quote in ("", token):
            quote = "" if quote else token
        elif name in values and not (match[2] and quote == "'"):
            token = f"{quote}{shlex.quote(values[name])}{quote}"
        pieces.append(token)
    return "".join([*pieces, command[at:]])


def _expand_for_cmd(command: str, values: Mapping[str, str]) -> str:
    """Windows's shell has only double quotes, and no way to escape within them."""

    def replace(match: re.Match[str]) -> str:
        if (name := match[1] or match[2]) not in values:
            return match[0]
        if re.search(r'["%\r\n]', values[name]):
            raise UsageError(
                f"cmd can't be given '{name}', which holds a \", a % or a line break. Use subprocess.run."
            )
        return values[name] if command.count('"', 0, match.start()) % 2 else f'"{values[name]}"'

    return _IN_WORD.sub(replace, command)


def _is_private(rules: Rules, path: str, is_folder: bool) -> bool:
    return path != "." and (rules.guards(path) or rules.why_not_sent(path, is_folder) == SECRET)


def check_host_path(call: Call, path: str) -> None:
    """Refuse a path that a sandbox had a say in, unless all that it can mean is the workspace's to share."""
    assert call.supervisor.current
    workspace = call.supervisor.current.workspace
    rules = workspace.rules()
    whole = os.path.join(call.session.folder, os.path.expanduser(path.replace("\0", "")))
    for meaning in (whole, *glob.iglob(whole, recursive=True, include_hidden=True)):
        real = Path(os.path.realpath(meaning))
        if not real.is_relative_to(workspace.root):
            problem = "leads out of the workspace"
        elif _is_private(rules, real.relative_to(workspace.root).as_posix(), real.is_dir()):
            problem = "names a secret or a file that only the host may change"
        else:
            continue
        raise UsageError(
            f"The path '{path[:200]}' came from a variable, and it {problem}. Type it out instead."
        )
