"""A sandbox's Python environment. The host decides what to install; the agent looks, fetches and places."""

from typing import Any, TypedDict

from fabric_kernel.common.requests.declarations import Request, operation


class InterpreterFacts(TypedDict):
    version: str
    implementation: str
    threads: str
    system: str
    machine: str
    libc: str
    has: list[str]
    """Which of ipykernel, xxhash and pip it has."""
    pip_wheel: str


class Inspection(TypedDict):
    interpreters: dict[str, InterpreterFacts]
    """The one for `cells`, and the `agent`'s too if that needs a base layer of its own."""
    bases: list[str]
    uv: bool
    gpu: bool
    xz: bool
    """Whether the agent's Python can decompress xz."""


class Package(TypedDict, total=False):
    """One distribution. docs/formats.md says what each key means; false and empty values are left out."""

    name: str
    version: str
    meant: str
    digest: str
    marks: list[str]
    needs: list[str]
    requires: list[str]
    modules: list[str]
    commands: list[str]
    entry_points: str
    private: bool
    editable: bool
    installed: bool
    dependency: bool


class Change(TypedDict):
    """What a running Python must know of an installation."""

    modules: dict[str, list[str]]
    """By the name of each new distribution."""
    native: list[str]
    """The new distributions that hold compiled code."""


class StepAnswer(TypedDict, total=False):
    """The agent's answer to one step of an `install`."""

    value: Any
    failure: str


class Wish(TypedDict):
    """A process in the sandbox waits for these distributions. Without names, it has stopped waiting."""

    number: int
    names: list[str]


class Grant(TypedDict):
    """The host's answer to a `Wish`."""

    number: int
    change: Change | None
    problem: str


@Request
def inspect(*, python: str | None, uv: str | None) -> Inspection:
    """Find the interpreter that `python` names, and describe what the machine has."""


@Request
def activate(*, bases: dict[str, str], defaults: dict[str, str]) -> str:
    """Make the writable layer over the base named for `cells`, and have cells and commands use it.

    `defaults` are environment variables for them, unless the user has set others.
    Answers with the digest that `note_requirements` last left in the layer, or "".
    """


@Request
def in_use(*, modules: list[str]) -> list[Package]:
    """The distributions that provide these modules or that cells installed, with their dependencies."""


@Request
def catalog() -> list[Package]:
    """Every distribution that cells can import."""


@Request
def present(*, names: list[str]) -> list[Package]:
    """Those of these distributions that are installed, each with its `requires`."""


@Request
def stand_in(*, versions: dict[str, list[str]]) -> None:
    """Note, by name, a version that is installed and the one that it stands in for."""


@Request
def pack(*, name: str, workspaces: list[str]) -> None:
    """Send a copy of one distribution."""


@Request
def install(*, base_for: str | None = None) -> None:
    """Take the steps of one installation, for the writable layer or for that interpreter's base."""


@Request
def pip_install(*, lines: list[str], constraints: list[str], folder: str, dependencies: bool) -> str:
    """Have pip install these lines of a requirements file, from that folder of the workspace.

    Answers with what pip said if it failed, else with "".
    """


@Request
def trim(*, dry_run: bool) -> int:
    """Remove this machine's layers that are past their limits. Returns the bytes that stay."""


@Request
def link_project(*, folder: str, name: str, version: str, scripts: dict[str, str]) -> None:
    """Install the project in that folder of the workspace in editable mode, without its build backend."""


@Request
def note_requirements(*, digest: str) -> None:
    """Remember in the layer which `--requirements` it has."""


@Request
def offer() -> None:
    """Take a catalog as one compressed message, then send each `Wish` for it and take each `Grant`."""


@operation("agent.packages.kernel")
def refresh(*, change: Change) -> list[str]:
    """Make the next import find what was installed. Answers with the names whose old version stays loaded."""


@operation("agent.packages.kernel")
def take_offer() -> None:
    """Let the kernel's imports find what is on offer."""
