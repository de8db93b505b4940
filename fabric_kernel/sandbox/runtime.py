"""What moving state needs of whatever runs cells: a sandbox, or the extension's own shell."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.requests.declarations import Answer, Operation, P
from fabric_kernel.workspace import Workspace

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest
    from fabric_kernel.workspace import SyncReport

Saved = dict[str, Any]
"""Variables as `common.state.save` describes them."""

ON_HOST = frozenset({"subprocess", "host"})
"""The targets whose cells can do all that the user can on this computer."""


class Surroundings(NamedTuple):
    folder: str | None
    """The current folder of cells."""
    values: dict[str, str]


class Runtime(ABC):
    label: str
    python: str
    workspace: Workspace

    @property
    @abstractmethod
    def untrusted(self) -> bool:
        """Whether the state here has been in an isolated sandbox, or was imported."""

    @abstractmethod
    def distrust(self) -> None:
        """Note that untrusted state has been loaded here."""

    @abstractmethod
    def status(self) -> dict[str, Any]:
        """The JSON of `%fabric status`."""

    @abstractmethod
    async def operate(self, operation: Operation[P, Answer], /, *_: P.args, **params: P.kwargs) -> Answer:
        """Run an operation on the shell that holds the variables."""

    @abstractmethod
    async def look_up(self, names: Sequence[str]) -> Surroundings:
        """The text of those of these variables that exist."""

    @abstractmethod
    async def sync(self) -> SyncReport:
        """Make the files here and the host's the same."""

    async def sync_before_leaving(self) -> bool:
        """Sync, but only tell the user of a fault that concerns files. Returns whether there was none."""
        await self.sync()
        return True

    @abstractmethod
    async def save(self, names: Sequence[str] | None = None) -> Saved:
        """Save variables here. They can be fetched or loaded until they are released."""

    @abstractmethod
    async def fetch(self, saved: Saved) -> int:
        """Put what was saved in the host's store. Returns the bytes that were new."""

    @abstractmethod
    async def release(self, saved: Saved) -> None:
        """Harmless if the runtime has gone."""

    @abstractmethod
    async def packages_in_use(self, modules: Sequence[str]) -> list[dict[str, Any]]:
        """The distributions behind these modules, for a manifest."""

    @abstractmethod
    async def catalog(self) -> dict[str, Any]:
        """The packages that cells could import here."""

    @abstractmethod
    async def stock(self, manifest: Manifest) -> tuple[int, list[str]]:
        """Get a snapshot's packages and chunks here. Returns the bytes sent, and notices."""

    async def rebuild(self, names: Sequence[str]) -> shell_requests.Rebuilt:
        """Run again the statements that made these variables, or all that the last load lost."""
        return await self.operate(shell_requests.rebuild, names=list(names), dry_run=False)

    @abstractmethod
    async def clear(self) -> None:
        """Go back to having no variables."""

    @abstractmethod
    async def load(self, saved: Saved, *, replace: bool = True) -> dict[str, Any]:
        """Load what was saved or stocked here. Returns `carried`, `not_carried` and `notices`."""
