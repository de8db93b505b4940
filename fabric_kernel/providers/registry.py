"""Finds providers through the entry point group `fabric_kernel.providers`."""

from __future__ import annotations

import functools
import importlib

from fabric_kernel.config.ssh_hosts import configured_hosts
from fabric_kernel.errors import UnavailableError, UsageError, did_you_mean
from fabric_kernel.providers.contract import Provider

GROUP = "fabric_kernel.providers"

# Reading every distribution's entry points would add tens of milliseconds to a kernel's start.
_DEFAULTS = {
    "subprocess": "fabric_kernel.providers.subprocess:SubprocessProvider",
    "bubblewrap": "fabric_kernel.providers.bubblewrap:BubblewrapProvider",
}


@functools.cache
def _entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points

    found = entry_points(group=GROUP)
    # Ours come last, so that no plugin takes the place of a built-in provider.
    ordered = sorted(found, key=lambda entry: entry.value.startswith("fabric_kernel."))
    return {entry.name: entry.value for entry in ordered}


def provider_names() -> list[str]:
    return sorted(_entry_points())


def load_provider(name: str) -> type[Provider]:
    reference = _DEFAULTS.get(name) or _entry_points().get(name)
    if reference is None:
        raise _unknown(name)
    module, _, attribute = reference.partition(":")
    try:
        found = getattr(importlib.import_module(module), attribute)
        if not issubclass(found, Provider):
            raise TypeError(f"{attribute} is not a Provider")
        if found.__abstractmethods__:
            raise TypeError(f"{attribute} lacks {', '.join(sorted(found.__abstractmethods__))}")
    except (Exception, SystemExit) as error:
        raise UnavailableError(
            f"The provider plugin '{name}' ({reference}) is broken: {type(error).__name__}: {error}. "
            "Upgrade or uninstall its package."
        ) from error
    return found


def _unknown(name: str) -> UsageError:
    from fabric_kernel.providers.elsewhere import ANSWERS

    if name in ANSWERS:
        return UsageError(ANSWERS[name])
    if name.lower() in (hosts := {host.lower(): host for host in configured_hosts()}):
        return UsageError(
            f"There is no provider '{name}'. For the host in your SSH config, write ssh://{hosts[name.lower()]}."
        )
    suggestion = did_you_mean(name, [*provider_names(), "local"])
    return UsageError(f"There is no provider '{name}'.{suggestion} `%fabric providers` lists them.")
