"""Names the option that opens the way, when a cell fails to connect because of the sandbox that it is in."""

from __future__ import annotations

import re

from fabric_kernel.config.target import LOCAL_ISOLATED, Target
from fabric_kernel.config.values import format_network
from fabric_kernel.providers import own_network

_REFUSED = re.compile(
    r"connection refused|ECONNREFUSED|connect call failed|could ?n[o']t connect|connection attempts failed",
    re.IGNORECASE,
)
_NO_WAY_OUT = re.compile(r"network is unreachable|failure in name resolution|not resolve host", re.IGNORECASE)
_LOOPBACK = re.compile(r"\b(?:localhost|127(?:\.\d{1,3}){3})\b(?:\W{1,4}(?:port\W{1,2})?(\d{2,5})\b)?|::1\b")


def network_hint(target: Target, failure: str, code: str) -> str | None:
    """`failure` is the cell's error and last output."""
    if target.is_limited and _NO_WAY_OUT.search(failure):
        reach = "passes only HTTP and HTTPS" if target.list_needs_proxy else "may be the cause"
        return (
            f"This sandbox has `--network {format_network(target.network or False)}`, which {reach}. "
            f"`%fabric handoff {target.label} --network true` lifts it."
        )
    if not (_REFUSED.search(failure) and _has_own_loopback(target)):
        return None
    ports = _LOOPBACK.findall(f"{failure}\n{code}")
    if not ports and re.search(r"://|host=|connect to \w+\.\w", failure):
        return None  # It names another machine.
    port = next(filter(None, ports), "PORT")
    everything = ", and `--network host` opens them all" if target.provider == "bubblewrap" else ""
    return (
        "Cells can't reach this computer's loopback or abstract sockets: `localhost` is the sandbox's own. "
        f"`%fabric handoff {target.label} --network localhost:{port}` opens one for HTTP{everything}."
    )


def _has_own_loopback(target: Target) -> bool:
    if target.provider == "bubblewrap" and not target.is_offline:
        return target.network != "host" and own_network.is_possible()
    return target.provider in LOCAL_ISOLATED
