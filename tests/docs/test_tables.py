"""The reference's tables have what the code has, and nothing else."""

import re

from fabric_kernel.cli import table as terminal
from fabric_kernel.commands.table import BURST, COMMANDS
from fabric_kernel.config.options import OPTIONS
from fabric_kernel.config.settings import SETTING_PARSERS, Settings
from fabric_kernel.providers.registry import load_provider, provider_names
from tests.docs.pages import DOCS, rows, spans


def first_column(page, *headings):
    return [span for row in rows(DOCS / page, *headings) for span in row[0]]


def flags_in(texts):
    return set(re.findall(r"--([\w-]+)", " ".join(texts)))


def flags_of(command):
    return {flag.name for flag in command.flags}


def usages(lines):
    return {line.partition(" --")[0]: flags_in([line]) for line in lines}


def test_magics():
    listed = usages(first_column("commands.md", "command", "does"))
    assert listed == {command.usage: flags_of(command) for command in COMMANDS.values()}
    assert flags_in(first_column("one-cell.md", "option")) == flags_of(BURST)


def test_terminal_commands():
    listed = {}
    for usage, flags in usages(filter(re.compile("fabric ").match, spans(DOCS / "cli.md"))).items():
        listed[usage.removeprefix("fabric ")] = flags
    for usage in ("exec COMMAND", "run [CODE]"):
        listed[usage] |= flags_in(first_column("cli.md", "option")) - {"json"}
    assert listed == {command.usage: flags_of(command) for command in terminal.COMMANDS.values()}


def test_target_options():
    assert sorted(first_column("configuration.md", "option")) == sorted(each.flag[2:] for each in OPTIONS)


def test_settings_and_their_defaults():
    listed = {key: default for (key,), default, _ in rows(DOCS / "configuration.md", "key", "default")}
    assert listed.keys() == SETTING_PARSERS.keys()
    assert (
        Settings(**{key: SETTING_PARSERS[key](*text) for key, text in listed.items() if text}) == Settings()
    )


def test_providers():
    assert sorted(first_column("providers/README.md", "target")) == sorted(["local", *provider_names()])


def test_which_providers_pause_and_which_end():
    *_, pause, end = (
        {name for name in row[0] if " " not in name} for row in rows(DOCS / "lifecycle.md", "target")
    )
    leased = {name: provider for name in provider_names() if (provider := load_provider(name)).leased}
    assert pause == {name for name, provider in leased.items() if provider.pausable}
    assert end == leased.keys() - pause
