"""A notebook's workspace, and the targets and settings that its `.fabric` gives it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fabric_kernel.config import trust
from fabric_kernel.config.fabric_file import FabricFile, ProviderCheck
from fabric_kernel.config.folders import find_file, find_root
from fabric_kernel.config.options import Pair, make_target, split_target
from fabric_kernel.config.settings import Settings
from fabric_kernel.config.target import LOCAL_ISOLATED, Target
from fabric_kernel.errors import ConfigError, NotFoundError, TrustError, UsageError


class Project:
    """A workspace with its `.fabric` as it was when found. Call `find` again to see edits."""

    def __init__(self, folder: Path, content: FabricFile | None) -> None:
        self.folder = folder
        self.root = content.root if content else find_root(folder)
        self.file = content.path if content else None
        self._content = content

    @classmethod
    def find(cls, folder: Path, check_provider: ProviderCheck | None = None) -> Project:
        """The project of a notebook in `folder`. A broken `.fabric` raises `ConfigError`."""
        folder = folder.resolve()
        file = find_file(folder)
        return cls(folder, FabricFile(file, check_provider) if file else None)

    @property
    def settings(self) -> Settings:
        """The settings in force. Those in an unconfirmed `.fabric` are left out."""
        obeyed = self._content.settings if self._content and not self.unconfirmed else None
        return Settings.from_environment(obeyed)

    @property
    def target_names(self) -> list[str]:
        return list(self._content.named) if self._content else []

    @property
    def unconfirmed(self) -> list[str]:
        """Why the file is not obeyed yet, as phrases that follow "it": "forwards HF_TOKEN"."""
        return self._not_accepted(self._reasons())

    def allow(self) -> list[str]:
        """Confirm the content, and return all that this accepts.

        Call it even when `unconfirmed` is empty: a variable such as `PYTHONPATH` needs confirming only once
        it is to be set outside a local sandbox.
        """
        if self._content is None:
            raise NotFoundError(f"There is no .fabric in {self.folder} or above. `fabric init` writes one.")
        reasons = self._reasons()
        for target in self._content.all_targets():
            reasons += trust.steering_reasons(target)
        reasons = list(dict.fromkeys(reasons))
        # Notebooks in other folders may have accepted other reasons for the same content.
        earlier = trust.confirmed_reasons(self._content)
        trust.confirm(self._content, sorted({*earlier, *reasons}))
        return reasons

    def starting_target(self, options: Iterable[Pair] = ()) -> Target | None:
        """The target that a kernel starts on. On None, the caller chooses a default and resolves it."""
        if chosen := self._chosen_by_environment():
            return self.resolve(chosen[0], [*chosen[1], *options])
        if self._content is None or self._content.provider is None:
            return None
        self._refuse(self.unconfirmed)
        return self.resolve(self._content.provider, options)

    def resolve(self, name: str, options: Iterable[Pair] = ()) -> Target:
        """The named target or provider `name`: the file's options that hold there, then `options`.

        Paths in `options` are relative to the notebook's folder. Raises `TrustError` if an unconfirmed file
        would have a say in the result.
        """
        if self._content is None:
            return make_target(name, options, self.folder)
        from_file = self._content.target(name)
        is_named = name.lower() in self._content.named
        if is_named or from_file.given_options() or trust.placement_reasons(self._content, self.folder):
            steering = [] if from_file.provider in LOCAL_ISOLATED else trust.steering_reasons(from_file)
            self._refuse(self._not_accepted(self._reasons() + steering))
        return make_target(from_file.label, options, self.folder, defaults=from_file)

    def describe(self, default_provider: str | None = None) -> dict[str, Any]:
        """The starting target and the settings, as JSON. A forwarded variable's value is None.

        An unconfirmed file is shown as it would apply, so that the user can review it.
        """
        content = self._content
        name, options = self._chosen_by_environment() or (content.provider if content else None, [])
        name = name or default_provider
        from_file = (
            content.target(name or "local") if content else make_target(name or "local", (), self.root)
        )
        target = make_target(from_file.label, options, self.folder, defaults=from_file)
        return {
            **_describe_target(target),
            "provider": target.label if name else None,
            "profile": content.profile.name if content and content.profile else None,
            "file": str(self.file) if self.file else None,
            "workspace": str(self.root),
            "unconfirmed": self.unconfirmed,
            "targets": {n: _describe_target(content.target(n)) for n in content.named} if content else {},
            "settings": dataclasses.asdict(Settings.from_environment(content.settings if content else None)),
        }

    def _chosen_by_environment(self) -> tuple[str, list[Pair]] | None:
        text = os.environ.get("FABRIC_PROVIDER", "").strip()
        if not text:
            return None
        try:
            name, options = split_target(text)
            make_target(name, options, self.folder)
        except UsageError as error:
            raise ConfigError(f"FABRIC_PROVIDER: {error}") from None
        return name, options

    def _reasons(self) -> list[str]:
        if self._content is None:
            return []
        return trust.content_reasons(self._content) + trust.placement_reasons(self._content, self.folder)

    def _not_accepted(self, reasons: list[str]) -> list[str]:
        if self._content is None or not reasons:
            return []
        accepted = trust.confirmed_reasons(self._content)
        return [reason for reason in reasons if reason not in accepted]

    def _refuse(self, reasons: list[str]) -> None:
        if reasons:
            raise TrustError(
                f"{self.file} is not confirmed, and it {'; '.join(reasons)}. "
                "Read it, then run `%fabric allow` or `fabric allow`."
            )


def _describe_target(target: Target) -> dict[str, Any]:
    others = {
        field: list(value) if isinstance(value, tuple) else value
        for field, value in target.to_json().items()
        if field in target.given_options()
    }
    return {
        "provider": target.label,
        "image": target.image,
        "mounts": others.pop("mount", []),
        "network": True,
        **others,
        "env": {variable.name: variable.value for variable in target.env},
    }
