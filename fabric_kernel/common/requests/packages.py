"""A sandbox's Python environment. The host decides what to install; the agent looks, fetches and places."""

from typing import Any, TypedDict

from fabric_kernel.common.requests.declarations import Request, operation


class Inspection(TypedDict):
    interpreters: dict[str, dict[str, Any]]
    """The one for `cells`, and the `agent`'s too if that needs a base layer of its own."""
    bases: list[str]
    uv: bool


@Request
def inspect(*, python: str | None, uv: str | None) -> Inspection:
    """Find the interpreter that `python` names, and describe what the machine has."""


@Request
def activate(*, bases: dict[str, str], defaults: dict[str, str]) -> None:
    """Make the writable layer over the base named for `cells`, and have cells and commands use it.

    `defaults` are environment variables for them, unless the user has set others.
    """


@Request
def in_use(*, modules: list[str]) -> list[dict[str, Any]]:
    """The distributions that provide these modules or that cells installed, with their dependencies."""


@Request
def catalog() -> list[dict[str, Any]]:
    """Every distribution that cells can import."""


@Request
def present(*, names: list[str]) -> list[dict[str, Any]]:
    """Those of these distributions that are installed."""


@Request
def stand_in(*, versions: dict[str, list[str]]) -> None:
    """Note, by name, a version that is installed and the one that it stands in for."""


@Request
def pack(*, name: str, workspaces: list[str]) -> None:
    """Send a copy of one distribution."""


@Request
def install(*, base_for: str | None = None) -> None:
    """Hold one installation's conversation, for the writable layer or for that interpreter's base."""


@Request
def wishes() -> None:
    """Pass on the kernel's requests for packages on offer, and take the host's answers."""


@operation("agent.packages.import_hook")
def refresh(*, change: dict[str, Any]) -> list[str]:
    """Make the next import find what was installed. Answers with the names whose old version stays loaded."""


@operation("agent.packages.import_hook")
def offer(*, modules: dict[str, list[str]]) -> None:
    """`modules` names the distributions that the host would install for each module."""
