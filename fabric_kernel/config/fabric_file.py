"""What a `.fabric` file asks for. Whether it is obeyed is for `project.py` to say."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fabric_kernel.config.options import OPTIONS, Pair, find_option, make_target, split_target, suggest
from fabric_kernel.config.profiles import Profile, find_profile
from fabric_kernel.config.quantities import quoted
from fabric_kernel.config.settings import SETTING_PARSERS
from fabric_kernel.config.syntax import parse_line
from fabric_kernel.config.target import LOCAL_ISOLATED, Target
from fabric_kernel.config.text import read_text
from fabric_kernel.config.values import parse_network, parse_provider
from fabric_kernel.errors import ConfigError, UsageError

MAX_BYTES = 64 * 1024
MAX_TARGETS = 50

ProviderCheck = Callable[[str], None]
"""Raises `UsageError` if there is no provider of this name."""

_OPTION_KEYS = tuple(option.field for option in OPTIONS)
_KEYS = ("profile", "provider", "target", *_OPTION_KEYS, *SETTING_PARSERS)
_ON_EVERY_TARGET = ("env", "network", "secret")
_RESERVED_NAMES = LOCAL_ISOLATED | {"subprocess", "host"}


class FabricFile:
    """Options stay text until a target is made, because a link in a path may change at any time."""

    def __init__(self, path: Path, check_provider: ProviderCheck | None = None) -> None:
        """Read and check the file. Raises only `ConfigError`."""
        self.path = path
        self.root = path.parent
        self.text = read_text(path, MAX_BYTES)
        self.settings: dict[str, Any] = {}
        self.profile: Profile | None = None
        self.named: dict[str, tuple[str, list[Pair]]] = {}
        self._options: list[Pair] = []
        self._provider: str | None = None
        self._check_provider = check_provider or (lambda name: None)

        entries = []
        for number, line in enumerate(self.text.split("\n"), start=1):
            with self._blaming(number):
                if entry := parse_line(line):
                    entries.append((number, *entry))
        # `provider` may name a target that a later line defines.
        for number, key, value in sorted(entries, key=lambda entry: entry[1] == "provider"):
            with self._blaming(number):
                self._take(key, value)

    @property
    def provider(self) -> str | None:
        """The provider that kernels start on: the named one, else `local` if an option needs a sandbox."""
        needs_sandbox = any(
            field not in ("env", "secret") and (field != "network" or parse_network(text) is not True)
            for field, text in self._options
        )
        return self._provider or ("local" if self.profile or needs_sandbox else None)

    def target(self, name: str) -> Target:
        """The named target or provider `name`, with the file's options that hold there."""
        return self._make(*self._definition(name))

    def all_targets(self) -> list[Target]:
        """The file's own target and its named ones, which together hold every option in the file."""
        own_provider, _ = self._definition(self._provider) if self._provider else ("local", [])
        return [self._make(own_provider, []), *map(self.target, self.named)]

    def _definition(self, name: str) -> tuple[str, list[Pair]]:
        return self.named.get(name.lower(), (name, []))

    def _make(self, name: str, own_options: list[Pair]) -> Target:
        bare = make_target(name, (), self.root)
        if self._is_own(bare):
            inherited = self.profile.options(bare.provider, self.root) if self.profile else []
            inherited += self._options
        else:
            inherited = [(field, text) for field, text in self._options if field in _ON_EVERY_TARGET]
        return make_target(name, [*inherited, *own_options], self.root)

    def _is_own(self, target: Target) -> bool:
        if self._provider:
            name, _ = self._definition(self._provider)
            return parse_provider(name) == (target.provider, target.address)
        # A file that names no provider leaves the choice of engine open, but bubblewrap has no images.
        if target.provider == "bubblewrap":
            return not self.profile and all(field != "image" for field, _ in self._options)
        return target.provider in LOCAL_ISOLATED

    @contextlib.contextmanager
    def _blaming(self, line: int) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise ConfigError(f"{self.path}, line {line}: {error}") from None

    def _take(self, key: str, value: str) -> None:
        if key not in _KEYS:
            fix = suggest(key, _KEYS) or " Keys are profile, provider, target, options and settings."
            raise UsageError(f"There is no key {quoted(key)}.{fix}")
        if not value.strip():
            raise UsageError(f"'{key}' has no value. Give it one, or remove the line.")
        if key == "profile":
            self.profile = find_profile(value)
        elif key == "provider":
            self._provider, options = self._checked_target(value, may_be_named=True)
            self._options += options
        elif key == "target":
            self._name_target(value)
        elif key == "stay":
            self.settings[key] = (*self.settings.get(key, ()), value)
        elif key in SETTING_PARSERS:
            self.settings[key] = SETTING_PARSERS[key](value)
        else:
            find_option(key).parse(value, self.root)
            self._options.append((key, value))

    def _name_target(self, value: str) -> None:
        name, *definition = value.split(maxsplit=1)
        if not definition or definition[0].startswith(("-", "=", ":")) or ":" in name or "=" in name:
            raise UsageError("A target needs a name and a provider, like `target: gpu ssh://lab`.")
        name, _ = parse_provider(name)
        provider, options = self._checked_target(definition[0], may_be_named=False)
        if name != parse_provider(provider)[0] and name in _RESERVED_NAMES:
            raise UsageError(f"'{name}' already has a meaning. Give the target another name.")
        self.named[name] = provider, options
        if len(self.named) > MAX_TARGETS:
            raise UsageError(f"A file can name {MAX_TARGETS} targets at most. Remove some.")

    def _checked_target(self, text: str, *, may_be_named: bool) -> tuple[str, list[Pair]]:
        name, options = split_target(text)
        provider = make_target(name, options, self.root).provider
        if not (may_be_named and provider in self.named):
            self._check_provider(provider)
        return name, options
