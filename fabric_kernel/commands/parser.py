"""From the text of a `%fabric` line to a call."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from fabric_kernel.commands.spec import JSON, Call, Command, Flag
from fabric_kernel.config.options import OPTIONS, suggest
from fabric_kernel.config.values import split_words
from fabric_kernel.errors import UsageError

MAX_LINE = 100_000
_WORD = re.compile(r"""(?:[^\s"'\\]|\\.?|"(?:[^"\\]|\\.)*+"?|'[^']*+'?)++""", re.DOTALL)
if os.name == "nt":  # There a backslash is part of a path, and may end it.
    _WORD = re.compile(r"""(?:[^\s"']|"[^"]*+"?|'[^']*+'?)++""")


def _words(text: str) -> Iterator[re.Match[str]]:
    """Words as they were typed, up to a comment."""
    for word in _WORD.finditer(text):
        if word[0].startswith("#"):
            return
        yield word


def _unquoted(word: str) -> str:
    return "".join(split_words(word))


def first_word(text: str) -> tuple[str, str]:
    """The first word, and the text after it."""
    if len(text) > MAX_LINE:
        raise UsageError(f"A %fabric line may have {MAX_LINE:,} characters at most. Put the rest in a file.")
    if "\0" in text:
        raise UsageError("The line holds a NUL character. Remove it.")
    word = next(_words(text), None)
    return (word[0], text[word.end() :]) if word else ("", "")


def all_flags(command: Command) -> list[Flag]:
    options = [Flag(option.flag[2:], option.help, option.metavar) for option in OPTIONS]
    return [*command.flags, JSON, *(options if command.takes_options else ())]


def parse(command: Command, text: str, call: Call) -> None:
    """Fill `call` from the text after the command's name."""
    flags = {spelling: flag for flag in reversed(all_flags(command)) for spelling in flag.spellings}
    waiting = list(command.arguments)
    optional = {flag.name for flag in command.flags if _may_stand_alone(flag)}
    words, only_arguments = _words(text), False
    for word in words:
        if word[0] == "--" and not only_arguments:
            only_arguments = True
        elif re.match(r"--?[^\W\d]", word[0]) and not only_arguments:
            is_alone = first_word(text[word.end() :])[0][:1] in ("", "-")
            if is_alone and word[0] in flags and flags[word[0]].name in optional:
                call.values[flags[word[0]].name] = [""]
            else:
                _take_flag(command, flags, _unquoted(word[0]), words, call)
        elif not waiting:
            fix = _fix_for_extra(word[0], text[: word.start()].split(), flags)
            raise UsageError(f"{word[0][:80]} is one word too many: it is `{command.magic}`. {fix}")
        elif waiting[0].kind == "shell":
            rest = text[word.start() :].rstrip()
            if (
                not only_arguments
                and (last := [word, *words][-1])[0] == "--json"
                and last.end() == len(text.rstrip())
            ):
                rest, call.values["json"] = rest.removesuffix("--json").rstrip(), ["true"]
            call.values[waiting.pop(0).name] = [rest]
            break
        elif waiting[0].repeats:
            call.values.setdefault(waiting[0].name, []).append(_unquoted(word[0]))
        elif call.has(waiting[0].name):
            raise _given_twice(waiting[0].name)
        else:
            call.values[waiting.pop(0).name] = [_unquoted(word[0])]
    if waiting and not waiting[0].optional and not call.has("help"):
        raise UsageError(f"{waiting[0].name.upper()} is missing: it is `{command.magic}`.")
    for name, values in call.values.items():
        if not all(values) and name not in optional:
            raise UsageError(f"{name.upper()} is empty. Give a value, or leave it out.")


def _may_stand_alone(flag: Flag) -> bool:
    return (flag.metavar or "").startswith("[")


def _given_twice(name: str) -> UsageError:
    return UsageError(f"{name.upper()} is given twice. Leave one out.")


def _fix_for_extra(word: str, before: list[str], flags: dict[str, Flag]) -> str:
    if any(each.startswith(("—", "–")) for each in (*before, word)):
        return "An option begins with two plain hyphens: retype its dash."
    if (spelling := f"--{word.partition('=')[0]}") in flags:
        return f"For the option, write {spelling}."
    with_values = {flag for flag in flags.values() if flag.metavar}
    if len(with_values) == 1 and not before:
        (only,) = with_values
        return f"Did you mean `--{only.name} {word[:80]}` ({only.help})?"
    if before[-1:] == ["ssh"]:
        return f"For an SSH host write ssh://{word[:80]}."
    if len(before) > 1 and (flag := flags.get(before[-2])) and flag.metavar:
        return f"{before[-2]} takes one word: put quotes around a value with spaces, or repeat it."
    return "Put quotes around a value with spaces."


def _no_such_flag(command: Command, spelling: str, flags: dict[str, Flag]) -> UsageError:
    meant = "target" if spelling == "--provider" else spelling.lstrip("-")
    if any(argument.name == meant for argument in command.arguments):
        fix = f" Give the value alone: it is `{command.magic}`."
    else:
        fix = suggest(spelling, flags) or f" `%fabric help {command.name}` lists the options."
    return UsageError(f"{command.name} has no option '{spelling[:80]}'.{fix}")


def _take_flag(
    command: Command, flags: dict[str, Flag], word: str, words: Iterator[re.Match[str]], call: Call
) -> None:
    spelling, has_value, value = word.partition("=")
    if spelling in ("--help", "-h"):
        call.values["help"] = ["true"]
        return
    if (flag := flags.get(spelling)) is None:
        raise _no_such_flag(command, spelling, flags)
    if call.has(flag.name) and any(argument.name == flag.name for argument in command.arguments):
        raise _given_twice(flag.name)
    if flag.metavar is None and has_value:
        raise UsageError(f"{spelling} takes no value. Write it alone.")
    if flag.metavar is None:
        value = "true"
    elif not has_value:
        following = next(words, None)
        if following is None or following[0] in (*flags, "--"):
            raise UsageError(f"{spelling} needs a value: {spelling} {flag.metavar}.")
        value = _unquoted(following[0])
    if flag is JSON or flag in command.flags:
        call.values.setdefault(flag.name, []).append(value)
    else:
        call.options.append((flag.name.replace("-", "_"), value))
