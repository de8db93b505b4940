"""The one table of target options, which magics, the command line, `.fabric` and Python all read."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fabric_kernel.config import values
from fabric_kernel.config.images import resolve_image, takes_oci_images
from fabric_kernel.config.quantities import (
    format_duration,
    format_number,
    format_size,
    parse_duration,
    parse_number,
    parse_switch,
    quoted,
)
from fabric_kernel.config.target import DataLink, EnvVar, Mount, Secret, Target
from fabric_kernel.errors import UsageError, did_you_mean

Pair = tuple[str, str]
"""An option's field and its value as text."""


class Option(NamedTuple):
    field: str
    metavar: str | None
    """None for a switch, whose text is "true" when it is given."""
    help: str
    parser: Callable[..., Any] = values.parse_word
    formatter: Callable[[Any], str] = str
    repeats: bool = False
    on_host: bool = False
    """The value holds a path on this computer, so the parser also takes the folder that it is relative to."""

    @property
    def flag(self) -> str:
        return "--" + self.field.replace("_", "-")

    def parse(self, text: str, base: Path) -> Any:
        if not text.strip():
            raise UsageError(f"The value is empty. Give {self.metavar or 'true or false'}, or leave it out.")
        if "\0" in text:
            raise UsageError("The value holds a NUL character. Remove it.")
        # Spaces at the end of a variable's value are part of it.
        text = text.lstrip() if self.field == "env" and "=" in text else text.strip()
        return self.parser(text, base) if self.on_host else self.parser(text)


OPTIONS = (
    Option("image", "IMAGE", "an image, an alias or the provider's template", values.parse_image),
    Option("python", "PATH|VERSION", "the interpreter that runs cells"),
    Option("cpus", "N", "processor cores", parse_number, format_number),
    Option("memory", "SIZE", "memory, like 4G", values.parse_memory, format_size),
    Option("gpu", "GPU", "a GPU type or count, as the provider names it", values.parse_gpu),
    Option("ttl", "DURATION", "the longest that the sandbox may live", parse_duration, format_duration),
    Option(
        "keep_running", "DURATION", "how long a busy cell outlives the host", parse_duration, format_duration
    ),
    Option(
        "network",
        "true|false|host|LIST",
        "the network, or the only hosts allowed",
        values.parse_network,
        values.format_network,
    ),
    Option(
        "env",
        "NAME[=VALUE]",
        "set a variable, or forward the host's",
        values.parse_env,
        values.format_env,
        repeats=True,
    ),
    Option(
        "secret",
        "NAME@HOST[:PORT][,...]",
        "give cells a placeholder, and requests to those hosts the value",
        values.parse_secret,
        values.format_secret,
        repeats=True,
    ),
    Option(
        "proxy", None, "send HTTP and HTTPS through this computer", lambda text: parse_switch(text) or None
    ),
    Option(
        "mount",
        "SRC:DST[:ro]",
        "show a host path in a local sandbox",
        values.parse_mount,
        values.format_mount,
        repeats=True,
        on_host=True,
    ),
    Option(
        "link",
        "PATH:DST",
        "show the remote machine's data in the workspace",
        values.parse_link,
        values.format_link,
        repeats=True,
    ),
    Option("dir", "PATH", "the project's folder on the remote machine", values.parse_remote_folder),
    Option("setup", "COMMAND", "a shell command that prepares the sandbox", str, repeats=True),
    Option(
        "requirements",
        "FILE",
        "install what a uv.lock, pyproject.toml or requirements.txt declares, and the project",
        values.host_path,
        on_host=True,
    ),
    Option("name", "NAME", "a name for the sandbox"),
    Option("identity", "FILE", "the SSH private key", values.host_path, on_host=True),
    Option("ssh_config", "FILE", "the SSH configuration file", values.host_path, on_host=True),
    Option("home", "PATH", "for `ssh` and `slurm`: the folder there for Fabric's own files", str),
    Option("queue", "PARTITION", "the Slurm partition"),
    Option("account", "ACCOUNT", "the Slurm account"),
    Option("slurm", "ARGS", "more arguments for sbatch", values.parse_command),
    Option("exec", "ARGV", "for `command`: what runs a process with stdin and stdout", values.parse_command),
    Option("context", "CONTEXT", "the kubectl context"),
    Option("namespace", "NAMESPACE", "the Kubernetes namespace"),
    Option("pod", "POD", "an existing pod to attach to"),
    Option("pod_template", "FILE", "a pod manifest to start from", values.host_path, on_host=True),
    Option("kernel", "FILE", "for `firecracker`: the Linux kernel to boot", values.host_path, on_host=True),
    Option("rootfs", "FILE", "for `firecracker`: the root image to copy", values.host_path, on_host=True),
    Option("cloud", None, "for `sbx`: run in Docker's cloud", lambda text: parse_switch(text) or None),
)

_BY_FIELD = {option.field: option for option in OPTIONS}
_PLURALS = {"mounts": "mount", "links": "link", "envs": "env", "secrets": "secret"}
# What Docker and the providers' SDKs call them.
_SYNONYMS = {
    **dict.fromkeys(("timeout", "lifetime"), "ttl"),
    **dict.fromkeys(("ram", "mem"), "memory"),
    **dict.fromkeys(("volume", "volumes", "v"), "mount"),
    **dict.fromkeys(("environment", "e"), "env"),
    **dict.fromkeys(("workdir", "directory", "folder", "cwd"), "dir"),
    "template": "image",
    "cores": "cpus",
    "partition": "queue",
    "time": "ttl",
    "gres": "gpu",
}


def suggest(name: str, choices: Collection[str]) -> str:
    """As `did_you_mean`, for a key or a flag, which may also be another tool's word for an option."""
    meant = "--" * name.startswith("-") + _SYNONYMS.get(name.lstrip("-").lower(), "?")
    return did_you_mean(meant if meant in choices else name, choices)


def find_option(name: str) -> Option:
    """The option with this field or flag."""
    if option := _BY_FIELD.get(name.lstrip("-").replace("-", "_")):
        return option
    names = [option.flag if name.startswith("-") else option.field for option in OPTIONS]
    fix = suggest(name, names) or f" The options are {', '.join(names)}."
    raise UsageError(f"There is no option {quoted(name)}.{fix}")


def make_target(name: str, options: Iterable[Pair], base: Path, defaults: Target | None = None) -> Target:
    """The target `name`, with `options` laid over those of `defaults`. Relative paths start at `base`.

    Options that repeat add up, though a variable or a destination given again replaces the earlier one.
    For the others the last value wins.
    """
    provider, address = values.parse_provider(name)
    given = defaults.given_options() if defaults else {}
    repeated: dict[str, list[Any]] = {}
    for field, text in options:
        option = find_option(field)
        try:
            value = option.parse(text, base)
        except UsageError as error:
            raise UsageError(f"{option.flag}: {error}") from None
        if option.repeats:
            repeated.setdefault(option.field, []).append(value)
        else:
            given[option.field] = value
    for field, items in repeated.items():
        given[field] = _last_of_each([*given.get(field, ()), *items])
    if hidden := {each.name for each in given.get("secret", ())}:
        given["env"] = tuple(each for each in given.get("env", ()) if each.name not in hidden)
    if given.get("network") == "host" and provider not in ("local", "bubblewrap"):
        given["network"] = True  # Only bubblewrap can choose between this computer's network and its own.
    if "image" in given and takes_oci_images(provider):
        given["image"] = resolve_image(given["image"])
    if os.path.dirname(given.get("python", "")) and uses_host_python(provider, given.get("image")):
        # Links stay as they are: a virtual environment's interpreter is one.
        given["python"] = os.path.abspath(base / os.path.expanduser(given["python"]))
    return Target(provider, address, **given)


def uses_host_python(provider: str, image: str | None) -> bool:
    """Whether `--python` names an interpreter on this computer."""
    return provider in ("subprocess", "bubblewrap") or (provider == "local" and image is None)


def _last_of_each(items: list[Any]) -> tuple[Any, ...]:
    match items[0]:
        case EnvVar() | Secret():
            return tuple({item.name: item for item in items}.values())
        case Mount() | DataLink():
            return tuple({item.destination: item for item in items}.values())
    return tuple(items)


def split_target(text: str) -> tuple[str, list[Pair]]:
    """The name and the options in a line such as `ssh://lab --python 3.12`."""
    words = iter(values.split_words(text))
    name = next(words, "")
    options = []
    for word in words:
        flag, separator, value = word.partition("=")
        if not flag.startswith("-"):
            raise UsageError(f"{quoted(flag)} is not an option. Put quotes around a value with spaces.")
        option = find_option(flag)
        if not separator:
            value = next(words, "") if option.metavar else "true"
        options.append((option.field, value))
    return name, options


def target_words(target: Target) -> list[str]:
    """The words that make this target again, for `shlex.join`. They hold no forwarded value."""
    words = [target.label]
    for field, value in target.given_options().items():
        option = _BY_FIELD[field]
        for item in value if option.repeats else [value]:
            if option.metavar:
                words += [option.flag, option.formatter(item)]
            elif item:
                words.append(option.flag)
    return words


def options_from_python(**keywords: object) -> list[Pair]:
    """Keyword arguments as (field, text) pairs. One that is None counts as not given."""
    pairs = []
    for name, value in keywords.items():
        option = find_option(_PLURALS.get(name, name))
        if value is None:
            continue
        if option.field == "python" and isinstance(value, float):
            raise UsageError('python: A number can\'t tell 3.10 from 3.1. Pass a string, like "3.12".')
        several = option.repeats and isinstance(value, list | tuple | Mapping)
        items: Any = (
            value.items() if several and isinstance(value, Mapping) else value if several else [value]
        )
        pairs += [(option.field, _as_text(option, item)) for item in items]
    return pairs


def _as_text(option: Option, value: object) -> str:
    from datetime import timedelta
    from numbers import Real

    match option.field, value:
        case ("env", EnvVar()) | ("mount", Mount()) | ("link", DataLink()) | ("secret", Secret()):
            return option.formatter(value)
        case _, bool() if option.field not in ("network", "gpu", "cloud", "proxy"):
            pass  # Or image=False would ask for an image called "False".
        case _, str() | Real():
            return str(value)
        case _, os.PathLike():
            return os.fsdecode(value)
        case _, timedelta():
            return format_number(value.total_seconds())
        case "env", [name, content]:
            return _as_variable(name, content)
        case "mount" | "link", [*parts]:
            return ":".join(map(str, parts))
        case "secret", [name, [*hosts]]:
            return f"{name}@{','.join(map(str, hosts))}"
        case "secret", [name, str() as host]:
            return f"{name}@{host}"
        case "network", [*hosts]:
            return ",".join(map(str, hosts)) or "false"
        case "exec" | "slurm", [*words]:
            return shlex.join(map(str, words))
    raise UsageError(
        f"`{option.field}` can't be of type {type(value).__name__}. Pass text: {option.metavar or 'true'}."
    )


def _as_variable(name: object, content: object) -> str:
    if not isinstance(name, str) or "=" in name:
        raise UsageError('`env` takes names without "=" as its keys. Write it like {"NAME": "value"}.')
    if isinstance(content, bytes | list | tuple | set | Mapping):
        raise UsageError(
            f"`env` can't give {quoted(name)} a value of type {type(content).__name__}. Pass text."
        )
    return name if content is None else f"{name}={content}"
