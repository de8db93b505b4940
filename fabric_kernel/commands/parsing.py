"""From the text of a `%fabric` line to a call."""

from __future__ import annotations

import re
from collections.abc import Iterator

from fabric_kernel.commands.spec import JSON, Call, Command, Flag
from fabric_kernel.config.options import OPTIONS
from fabric_kernel.config.values import split_words
from fabric_kernel.errors import UsageError, did_you_mean

MAX_LINE = 100_000
_WORD = re.compile(r"""(?:[^\s"'\\]|\\.?|"(?:[^"\\]|\\.)*+"?|'[^']*+'?)++""", re.DOTALL)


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
    words, only_arguments = _words(text), False
    for word in words:
        if word[0] == "--" and not only_arguments:
            only_arguments = True
        elif re.match(r"--?[^\W\d]", word[0]) and not only_arguments:
            _take_flag(command, flags, _unquoted(word[0]), words, call)
        elif not waiting:
            raise UsageError(
                f"{word[0][:80]} is one word too many: it is `{command.magic}`. "
                "Put quotes around a name with spaces."
            )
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
        else:
            call.values[waiting.pop(0).name] = [_unquoted(word[0])]
    if waiting and not waiting[0].optional and not call.has("help"):
        raise UsageError(f"{waiting[0].name.upper()} is missing: it is `{command.magic}`.")
    for name, values in call.values.items():
        if not all(values):
            raise UsageError(f"{name.upper()} is empty. Give a value, or leave it out.")


def _take_flag(
    command: Command, flags: dict[str, Flag], word: str, words: Iterator[re.Match[str]], call: Call
) -> None:
    spelling, has_value, value = word.partition("=")
    if spelling in ("--help", "-h"):
        call.values["help"] = ["true"]
        return
    if (flag := flags.get(spelling)) is None:
        fix = did_you_mean(spelling, flags) or f" `%fabric help {command.name}` lists the options."
        raise UsageError(f"{command.name} has no option '{spelling[:80]}'.{fix}")
    if flag.metavar is None and has_value:
        raise UsageError(f"{spelling} takes no value. Write it alone.")
    if flag.metavar is None:
        value = "true"
    elif not has_value:
        following = next(words, None)
        if following is None or following[0] in flags:
            raise UsageError(f"{spelling} needs a value: {spelling} {flag.metavar}.")
        value = _unquoted(following[0])
    if flag is JSON or flag in command.flags:
        call.values.setdefault(flag.name, []).append(value)
    else:
        call.options.append((flag.name.replace("-", "_"), value))
