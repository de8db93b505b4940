"""The values of target options, from text. Each parser raises `UsageError` with the cause and the fix."""

from __future__ import annotations

import difflib
import os
import posixpath
import re
import shlex
from pathlib import Path
from typing import Literal

from fabric_kernel.config.quantities import SWITCHES, parse_size, quoted
from fabric_kernel.config.target import DataLink, EnvVar, Mount, Secret
from fabric_kernel.errors import UsageError, did_you_mean

WORKSPACE = "/workspace"
"""Where mounts find the workspace in a sandbox."""

_READ_ONLY = ("ro", "readonly", "read-only")
_ADDRESS = re.compile(
    r"(?:[^-\s/:][^\s/:]*@)?(?:\[[0-9A-Fa-f:.]+(?:%[\w.-]+)?\]|\w[\w.+%-]*)(?::(?P<port>[0-9]{1,5}))?"
)
_SECRET_HOST = r"(?:\[[0-9a-f:.]+\]|(?:\*\.[a-z0-9_-]+\.)?[a-z0-9_][a-z0-9_.-]*)(?::(?P<port>[0-9]{1,5}))?"


def parse_provider(text: str) -> tuple[str, str | None]:
    """The provider and the address in `docker` or `ssh://user@host:22`."""
    scheme, separator, address = text.strip().partition("://")
    provider = scheme.lower()
    if not re.fullmatch(r"\w[\w.-]*", provider):
        fix = "`%fabric providers` lists them."
        if "@" in text or provider.startswith("ssh"):
            fix = "For an SSH host write ssh://user@host."
        elif text.startswith(("{", "$")):
            fix = "A variable never becomes one: type it out."
        raise UsageError(f"{quoted(scheme)} is not a target. {fix}")
    if not separator and provider != "ssh":
        return provider, None
    if provider not in ("ssh", "slurm"):
        meant = difflib.get_close_matches(provider, ("ssh", "slurm"), 1)
        fix = f"{meant[0]}://{address[:80]}" if meant else f"'{provider}' alone, or ssh://host"
        raise UsageError(f"Only ssh:// and slurm:// targets have an address. Write {fix}.")
    address = address.removesuffix("/")
    if re.match(r"[^@:]*:.*@", address):
        raise UsageError(
            "An SSH address can't hold a password. Leave it out, and use a key: --identity FILE."
        )
    match = _ADDRESS.fullmatch(address)
    if not match or not address.isprintable() or not 0 < int(match["port"] or 22) < 65536:
        raise UsageError(
            f"{quoted(text)} is not an SSH address. "
            f"Write {provider}://[user@]host[:port], with an IPv6 host in brackets: {provider}://[::1]:22."
        )
    return provider, address


def parse_word(text: str) -> str:
    """Text that is safe as one argument of a provider's command line."""
    if text.startswith("-") or not text.isprintable():
        raise UsageError(f"{quoted(text)} starts with '-' or holds a control character. Remove it.")
    return text


def parse_remote_folder(text: str) -> str:
    """A folder on another machine. A relative one starts at the account's home there."""
    path = posixpath.normpath(parse_word(text))
    if re.match(r"[A-Za-z]:[\\/]|\$", path):
        raise UsageError(f"{quoted(text)} is no path on that machine. Write it out, like /scratch/me/churn.")
    return path if path.startswith(("/", "~")) else f"~/{path}"


def parse_image(text: str) -> str:
    if " " in text:
        raise UsageError(f"{quoted(text)} is not an image name. Write it without spaces, like python:3.12.")
    return parse_word(text)


def parse_gpu(text: str) -> str | None:
    switch = SWITCHES.get(text.lower())
    if switch and text != "1":
        raise UsageError(f"{quoted(text)} names no GPU. Give a count, `all` or a type, like A100.")
    return None if switch is False else parse_word(text)


def parse_memory(text: str) -> int:
    size = parse_size(text, binary=True)  # 4GB of memory is 4 GiB, to Docker and to everyone else.
    if size < 1024**2:
        raise UsageError(f"{quoted(text)} is only {size} bytes. Give a unit, like 512M or 4G.")
    return size


def parse_network(text: str) -> bool | Literal["host"] | tuple[str, ...]:
    if text.lower() == "host":
        return "host"
    if (switch := SWITCHES.get(text.lower())) is not None:
        return switch
    hosts = [
        word.strip("'\"") for word in re.sub(r"^\[(.*)\]$", r"\1", text).lower().replace(",", " ").split()
    ]
    for host in hosts:
        # A mistyped "false" must not pass for a host.
        looks_like_host = "." in host or ":" in host or host == "localhost"
        if not looks_like_host or not re.fullmatch(r"[\w*.:\[][\w*.:\[\]-]*(?:/[0-9]{1,3})?", host):
            fix = did_you_mean(host, ("true", "false")) or " A list looks like example.org,10.0.0.0/8."
            raise UsageError(f"{quoted(host)} is not true, false, a host name or an address range.{fix}")
    return tuple(dict.fromkeys(hosts)) or False


def format_network(network: bool | str | tuple[str, ...]) -> str:
    return ",".join(network) if isinstance(network, tuple) else str(network).lower()


def parse_secret(text: str) -> Secret:
    name, _, listed = text.partition("@")
    hosts = listed.lower().replace(",", " ").split()
    if not hosts or not re.fullmatch(r"[A-Za-z_]\w*", name):
        # The text is left out: it may be the secret itself.
        raise UsageError(
            "Write a variable's name and the hosts that may get its value, like HF_TOKEN@huggingface.co."
        )
    for host in hosts:
        match = re.fullmatch(_SECRET_HOST, host)
        if not match or not 0 < int(match["port"] or 443) < 65536:
            fix = (
                "Give each secret a --secret of its own."
                if "@" in host
                else "Write it without https:// or a path."
            )
            raise UsageError(f"{quoted(host)} is not a host, HOST:PORT or *.example.org. {fix}")
    return Secret(name, tuple(dict.fromkeys(hosts)))


def format_secret(secret: Secret) -> str:
    return f"{secret.name}@{','.join(secret.hosts)}"


def parse_env(text: str) -> EnvVar:
    name, separator, value = text.partition("=")
    if not re.fullmatch(r"[^\W\d][\w.-]*", name):
        # The text is left out: it may be a secret that lost its name.
        raise UsageError(
            "A variable's name is letters, digits and '_'. Write NAME=VALUE, or NAME to forward it."
        )
    return EnvVar(name, value if separator else None)


def format_env(variable: EnvVar) -> str:
    return variable.name if variable.value is None else f"{variable.name}={variable.value}"


def host_path(text: str, base: Path) -> str:
    """An absolute path with its links followed, so that what is checked is what is opened."""
    return os.path.realpath(base / os.path.expanduser(text))


def parse_mount(text: str, base: Path) -> Mount:
    # A colon after a Windows drive letter separates nothing.
    drive = text[:2] if re.match(r"[A-Za-z]:(\\|/.*:/)", text) else ""
    source, *rest = (part.strip() for part in text[len(drive) :].split(":"))
    mode = rest.pop().lower() if rest and rest[-1].lower() in (*_READ_ONLY, "rw") else "rw"
    if not source or len(rest) > 1:
        raise UsageError(f"{quoted(text)} is not a mount. Write SRC:DST, or SRC:DST:ro for read-only.")
    destination = "".join(rest) or os.path.expanduser(source).replace(os.sep, "/")
    destination = "/" + posixpath.normpath(posixpath.join(WORKSPACE, destination)).lstrip("/")
    if destination == "/":
        raise UsageError(f"{quoted(text)} would cover the sandbox's root. Choose a folder, like /data.")
    return Mount(host_path(drive + source, base), destination, read_only=mode in _READ_ONLY)


def format_mount(mount: Mount) -> str:
    return f"{mount.source}:{mount.destination}{':ro' if mount.read_only else ''}"


def parse_link(text: str) -> DataLink:
    path, _, typed = (part.strip() for part in text.rpartition(":"))
    if not path or not typed:
        raise UsageError(f"{quoted(text)} is not a link. Write PATH:DST, like /scratch/images:data/images.")
    destination = posixpath.normpath(typed).removeprefix(WORKSPACE + "/")
    if destination.split("/")[0] in ("", ".", ".."):
        raise UsageError(
            f"{quoted(typed)} is not inside the workspace. Use a relative path, like data/images."
        )
    return DataLink(path, destination)


def format_link(link: DataLink) -> str:
    return f"{link.path}:{link.destination}"


def parse_command(text: str) -> str:
    split_words(text)
    return text


def split_words(text: str) -> list[str]:
    """Words as a shell splits them, with nothing expanded. On Windows a backslash is part of a path."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if os.name == "nt":
        lexer.escape = ""
    try:
        return list(lexer)
    except ValueError:
        raise UsageError("A quote is not closed, or a backslash ends the line. Close or remove it.") from None
