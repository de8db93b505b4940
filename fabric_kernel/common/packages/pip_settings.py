"""pip's settings, for where pip's own files are not read. A company's mirror is usually named only there."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping

_FILES = (
    *("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf"),
    *("~/Library/Application Support/pip/pip.conf", "~/AppData/Roaming/pip/pip.ini"),
)
_UV_NAMES = {
    "PIP_INDEX_URL": "UV_INDEX_URL",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_FIND_LINKS": "UV_FIND_LINKS",
    "PIP_NO_INDEX": "UV_NO_INDEX",
    "PIP_CERT": "SSL_CERT_FILE",
    "PIP_CLIENT_CERT": "SSL_CLIENT_CERT",
    "PIP_PROXY": "ALL_PROXY",
    "PIP_TRUSTED_HOST": "UV_INSECURE_HOST",
}
_OF_UV = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")


def is_on(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "yes", "on")


def has_no_source(env: Mapping[str, str], prefix: str) -> bool:
    """Whether pip is told to ask no index, and has no folder of wheels either."""
    settings = _read(env, prefix)
    return is_on(settings.get("PIP_NO_INDEX")) and "PIP_FIND_LINKS" not in settings


def names_in_use(env: Mapping[str, str]) -> list[str]:
    """The settings that tell pip or uv where to find packages or how to get there, as variables' names."""
    return [name for name in _read(env) if name != "PIP_NO_INDEX"] + [name for name in _OF_UV if name in env]


def for_uv(env: Mapping[str, str], prefix: str = sys.prefix) -> dict[str, str]:
    """Variables that make uv look where the pip of the environment at `prefix` would, and trust the same."""
    settings = {_UV_NAMES[name]: value for name, value in _read(env, prefix).items()}
    # A company's certificate is in the system's store. Older releases of uv know only the second name.
    settings |= {"UV_SYSTEM_CERTS": "1", "UV_NATIVE_TLS": "1"}
    if "UV_DEFAULT_INDEX" in env:
        settings.pop("UV_INDEX_URL", None)
    # pip only warns of a folder that is missing, where uv fails.
    for name, separator in (("UV_FIND_LINKS", ","), ("UV_EXTRA_INDEX_URL", " ")):
        places = [place.removeprefix("file://") for place in settings.pop(name, "").split()]
        if places := [place for place in places if "://" in place or os.path.exists(place)]:
            settings[name] = separator.join(places)
    if "UV_EXTRA_INDEX_URL" in settings:
        settings["UV_INDEX_STRATEGY"] = "unsafe-first-match"  # As pip, it may go on to the next index.
    return settings


def mirrors(env: Mapping[str, str]) -> dict[str, str]:
    """Variables that lead pip to the same servers from inside a sandbox. None holds a login."""
    settings, shared = _read(env), {}
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST"):
        places = settings.get(name, "").split()
        if places := [place for place in places if "@" not in place and not place.startswith(("file:", "/"))]:
            shared[name] = " ".join(places)
    return shared


def _read(env: Mapping[str, str], prefix: str = sys.prefix) -> dict[str, str]:
    """By the name of pip's variable for each."""
    chosen = env.get("PIP_CONFIG_FILE", "")
    own = [f"{env.get('XDG_CONFIG_HOME', os.devnull)}/pip/pip.conf", f"{prefix}/pip.conf", chosen]
    files = [] if chosen == os.devnull else [*map(os.path.expanduser, _FILES), *own]
    settings: dict[str, str] = {}
    if files := list(filter(os.path.isfile, files)):
        import configparser

        parser = configparser.RawConfigParser(strict=False)
        with contextlib.suppress(configparser.Error, UnicodeError):
            parser.read(files)
        for section in filter(parser.has_section, ("global", "install")):
            settings |= {
                f"PIP_{key.upper().replace('-', '_')}": value for key, value in parser.items(section)
            }
    settings |= env
    return {name: settings[name].strip() for name in _UV_NAMES if settings.get(name)}
