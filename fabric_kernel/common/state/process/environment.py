"""The folder, `sys.path` and the environment: only what cells changed, and no secrets."""

from __future__ import annotations

import os
import re
import sys
import time
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.process.aspect import Aspect
from fabric_kernel.common.state.session import Session

SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL)S?(?![A-Z])|(^|_)(PASS|PAT|AUTH|COOKIE|DSN)(_|$)|_PWD$",
    re.IGNORECASE,
)
SECRET_VALUE = re.compile(
    r"://[^/\s:]*:[^/\s]+@|PRIVATE KEY-|(?i:password|secret|token|accountkey|sig)=|^Bearer "
    r"|^(sk-|gh[pousr]_|github_pat_|glpat-|hf_|xox[a-z]-|AKIA|ASIA|AIza|eyJ)[\w.-]{12,}"
)
DOTENV_NAME = re.compile(r"^\s*(?:export\s+)?([A-Za-z_][\w.]*)\s*=", re.MULTILINE)
# Shorter values occur in ordinary text, which must not be blanked out.
SHORTEST_SECRET = 6
# They describe this process, and the next has its own.
UNCARRIED = ("PWD", "OLDPWD", "MPLBACKEND", "JPY_SESSION_NAME", "IPYKERNEL_CELL_NAME")


class _Past:
    def __init__(self) -> None:
        self.raw: dict[Any, Any] = {}
        self.changes: dict[str, str | None] = {}
        self.secrets: set[str] = set()
        # Variables that came with a load, and so are the notebook's even if this machine had the same value.
        self.loaded: set[str] = set()


def _pinned(session: Session) -> dict[str, str]:
    """What cells assigned, which follows them even where it is the value that the process inherited."""
    pinned = {name: os.environ[name] for name in session.cache(_Past).loaded if name in os.environ}
    now, first = os.environ._data, session.first_raw_environment  # type: ignore[attr-defined]
    for name in session.facts().environment.keys() & os.environ.keys():
        key = os.environ.encodekey(name)
        # An assignment that really ran stores a new object, but Python shares those of one character.
        if now[key] is not first.get(key) or len(now[key]) < 2:
            pinned[name] = os.environ[name]
    return {name: pinned[name] for name in sorted(pinned) if name not in UNCARRIED}


def _changes(session: Session) -> dict[str, str | None]:
    past, raw = session.cache(_Past), os.environ._data  # type: ignore[attr-defined]
    if raw != past.raw:
        now, first = dict(os.environ), session.first_environment
        names = [name for name in first | now if now.get(name) != first.get(name) and name not in UNCARRIED]
        past.changes, past.raw = {name: now.get(name) for name in names}, dict(raw)
    return past.changes | _pinned(session)


def _dotenv_names(session: Session) -> set[str]:
    paths = {os.path.join(folder, ".env") for folder in (session.workspace, ".")}
    for _, text in session.sources:
        if "dotenv" in text:
            paths.update(re.findall(r"[\w./-]*\.env[\w.-]*", text))
    names: set[str] = set()
    for path in filter(os.path.isfile, paths):
        try:
            with open(path, errors="replace") as file:
                names.update(DOTENV_NAME.findall(file.read(1 << 20)))
        except OSError:
            continue
    return names


def _secrets(session: Session) -> dict[str, str]:
    """The changed variables that must stay behind."""
    changed = {name: value for name, value in _changes(session).items() if value}
    if not changed:
        return {}
    named = session.secret_names | _dotenv_names(session)
    forwarded = _forwarded(session)
    return {
        name: value
        for name, value in changed.items()
        if name in named
        or (SECRET_NAME.search(name) and not (name.upper().endswith("TOKENS") and value.isdigit()))
        or SECRET_VALUE.search(value)
        or any(secret in value for secret in forwarded)
    }


def _forwarded(session: Session) -> set[str]:
    values = (
        environment.get(name, "")
        for name in session.secret_names
        for environment in (os.environ, session.first_environment)
    )
    return {value for value in values if len(value) >= SHORTEST_SECRET}


def secret_values(session: Session) -> list[str]:
    """What to blank out of the text of cells and messages, longest first."""
    known = session.cache(_Past).secrets
    known |= _forwarded(session) | {
        value for value in _secrets(session).values() if len(value) >= SHORTEST_SECRET
    }
    return sorted(known, key=lambda value: (-len(value), value))


def _capture_environment(saving: Saving) -> dict[str, Any]:
    session = saving.session
    secrets = _secrets(session)
    if secrets:
        saving.notice(f"environment variables that may be secret were left out: {', '.join(secrets)}.")
    carried: dict[str, Any] = {}
    for name, value in _changes(session).items():
        first = session.first_environment.get(name)
        if value and first and name.endswith("PATH") and first in value:
            # What was added to a search path goes around the other machine's own.
            carried[name] = [part.split(os.pathsep) for part in value.split(first, 1)]
        elif name not in secrets:
            carried[name] = value
    return carried


def _apply_environment(loading: Loading, carried: dict[str, Any]) -> None:
    session = loading.session
    first, zone = session.first_environment, os.environ.get("TZ")
    undone = _changes(session).keys() - _secrets(session).keys() if loading.replace else ()
    for name, value in ({name: first.get(name) for name in undone} | carried).items():
        if isinstance(value, list):
            value = os.pathsep.join(filter(None, [*value[0], first.get(name), *value[1]]))
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    past = session.cache(_Past)
    past.loaded = (set() if loading.replace else past.loaded) | {
        name for name, value in carried.items() if isinstance(value, str)
    }
    if os.environ.get("TZ") != zone and hasattr(time, "tzset"):
        time.tzset()


def _added_paths(session: Session) -> list[Any]:
    return [
        entry
        for entry in sys.path
        if entry not in session.first_path and (session.holds(str(entry)) or "-packages" not in str(entry))
    ]


def _capture_path(saving: Saving) -> tuple[list[Any], list[Any]]:
    added = _added_paths(saving.session)
    # IPython puts the current folder after the standard library, so only the latter marks the front.
    library = os.path.dirname(os.__file__)
    front = sys.path[: sys.path.index(library)] if library in sys.path else []
    return [entry for entry in added if entry in front], [entry for entry in added if entry not in front]


def _apply_path(loading: Loading, added: tuple[list[Any], list[Any]]) -> None:
    dropped = _added_paths(loading.session) if loading.replace else [*added[0], *added[1]]
    sys.path[:] = [*added[0], *(entry for entry in sys.path if entry not in dropped), *added[1]]


def _apply_folder(loading: Loading, folder: str) -> None:
    if loading.session.holds(folder):
        # An empty folder may not have come with the files.
        os.makedirs(folder, exist_ok=True)
    os.chdir(folder)


ASPECTS = [
    Aspect("current folder", lambda saving: os.getcwd(), _apply_folder),
    Aspect("sys.path", _capture_path, _apply_path),
    Aspect("environment", _capture_environment, _apply_environment),
]
