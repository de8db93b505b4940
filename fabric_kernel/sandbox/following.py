"""What goes with code from one target to the next: its limit on the network, and its secrets."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from pathlib import Path

from fabric_kernel.config.hosts import HostPattern
from fabric_kernel.config.target import Secret, Target
from fabric_kernel.config.values import format_network
from fabric_kernel.errors import UsageError
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.targets import open_provider


def follow(target: Target, source: Target, typed: Collection[str], root: Path) -> Target:
    """`target` for code that comes from `source`. Refuses one that can't hold the source's limit.

    Only an option that the user `typed` for this very move lifts the limit. A `.fabric` does not.
    """
    own = {each.name for each in target.secret} | {each.name for each in target.env}
    secrets = [each for each in source.secret if each.name not in own]
    if "network" in typed:
        secrets = list(_within_limit(secrets, target))
    elif source.is_limited and "network" in open_provider(source, root, Reporter()).options:
        target = _with_limit(target, source, typed)
        if target.provider == "host" or not open_provider(target, root, Reporter()).holds_network_limit():
            raise UsageError(
                f"This code runs with `--network {format_network(source.network or False)}`, and "
                f"{target.label} can't hold that limit. To lift it, add `--network true`."
            )
    return dataclasses.replace(target, secret=(*secrets, *target.secret))


def _with_limit(target: Target, source: Target, typed: Collection[str]) -> Target:
    limit = source.network
    if target.network is False or (target.allowed_hosts and source.allowed_hosts):
        limit = tuple(filter((source.allowed_hosts or ()).__contains__, target.allowed_hosts or ())) or False
    if "proxy" in typed:
        return dataclasses.replace(target, network=limit)
    # Without a list, `--proxy` opens every public host.
    proxy = (target.proxy or source.proxy) if limit else source.proxy if source.network is False else None
    return dataclasses.replace(target, network=limit, proxy=proxy)


def _within_limit(secrets: list[Secret], target: Target) -> Iterator[Secret]:
    """A secret opens the way to its hosts, so one that is merely inherited must not widen a new limit."""
    listed = [HostPattern.parse(each) for each in target.allowed_hosts or ()]
    is_open = not target.is_limited or (target.proxy and not listed)
    for secret in secrets:
        patterns = {host: HostPattern.parse(host) for host in secret.hosts}
        hosts = [
            host
            for host, (name, port) in patterns.items()
            if is_open or any(each.matches(name, port or 443) for each in listed)
        ]
        if hosts:
            yield Secret(secret.name, tuple(hosts))
