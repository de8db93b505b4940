"""What a provider is: it makes and ends machines, and starts a process on one with stdin and stdout.

The kernel, files, snapshots, forwarded variables, `--setup` and `--python` are written once above this.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fabric_kernel.common.requests.job import Parking
from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.target import Mount, Target
from fabric_kernel.errors import UsageError
from fabric_kernel.providers.find_python import FIND_PYTHON
from fabric_kernel.reporter import Reporter

ID_TAG = "fabric-id"
OWNER_TAG = "fabric-owner"
LEASE_SECONDS = 300.0
JOB_SECONDS = 24 * 3600.0
"""A job's time limit by default, where its machine is billed or leased."""
PARKING_FOLDER = "/mnt/fabric-results"

_SHARED_OPTIONS = frozenset({"python", "env", "setup", "requirements", "name", "ttl", "secret", "proxy"})
_REMOTE_OPTIONS = frozenset({"dir", "link", "keep_running"})


@dataclass(frozen=True)
class Host:
    """What a provider may use of this computer."""

    owner: str
    """Tags every machine, under `OWNER_TAG`. `list` returns only machines that bear it."""
    secrets: Secrets
    reporter: Reporter


@dataclass(frozen=True)
class Request:
    id: str
    """Fabric's id for the sandbox, as in `fab-1a2b3c4d`. It is on disk before `create` is called."""
    lease: float = LEASE_SECONDS
    """Seconds after which the provider should pause or end the machine, unless `renew` is called."""
    mounts: tuple[Mount, ...] = ()
    """For a `local` provider: all that the sandbox may see of the host, outer folders first."""
    needs_python: bool = True
    """False for `fabric create` and `fabric shell`: an image without Python is then left as it is."""
    is_job: bool = False
    """Its results should last until `destroy`, however long after the machine's end that comes."""


@dataclass
class Machine:
    """All that another process needs to reach a sandbox again. It is stored as JSON: no secrets."""

    id: str
    handle: dict[str, Any] = field(default_factory=dict)
    """The provider's own ids. Empty when the host died during `create`: look for `ID_TAG` then."""
    persistent: bool = False
    """The user named this machine or already had it. Fabric leaves it running, and says so."""
    deadline: float | None = None
    """The Unix time at which the machine ends however often it is renewed, if there is one."""
    ttl_ends: float | None = None
    """When Fabric must begin to end it, in place of `--ttl` counted from the request."""
    home: str | None = None
    """The folder for Fabric's files there. By default, one under the user's cache folder."""
    memory_limit: int | None = None
    """The bytes to which its memory grows on demand, where the machine itself shows only what it has now."""


@dataclass(frozen=True)
class Listing:
    machine: Machine
    status: str
    """`running`, `paused`, `stopped` or `starting`."""


class Process(ABC):
    """A process on a machine. A broken connection raises `TransientError` or ends the output."""

    @property
    def bytes_outside_log(self) -> int:
        """How much of stdout came in file calls, and so does not count towards `Provider.recycle_after`."""
        return 0

    @abstractmethod
    async def read(self) -> bytes:
        """The next piece of stdout, or b"" at its end."""

    @abstractmethod
    async def read_stderr(self) -> bytes:
        """The next piece of stderr, or b"" at its end. The caller drains it."""

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Write to stdin, waiting while the way is full. Calls never overlap, and come coalesced."""

    @abstractmethod
    async def wait(self) -> int:
        """The exit code."""

    @abstractmethod
    async def close(self) -> None:
        """Drop the connection. What the process left in the background lives on. Harmless twice."""


class Provider(ABC):
    """One instance serves one target. Import an SDK only in the methods that call it.

    Methods raise only `FabricError`s: translate the SDK's at this edge, without the key in the message.
    """

    name: ClassVar[str]
    summary: ClassVar[str] = ""
    options: ClassVar[frozenset[str]] = frozenset()
    """The `Target` fields that this provider honours itself. Any other is refused for it."""
    isolated: ClassVar[bool] = True
    local: ClassVar[bool] = False
    """Runs on this computer and shares folders with it, so files need no copying."""
    owns_machine: bool = True
    """`destroy` ends all that ran there. False where the provider only attaches, as to an SSH host."""
    disk_lasts: ClassVar[bool] = False
    """Files outlast every sandbox, as on an SSH host. Those of a `persistent` machine always do."""
    shares_network: ClassVar[bool] = False
    """Machines of one target can usually reach each other's ports, so a cluster's workers try that first."""
    billed: ClassVar[bool] = False
    """Costs money while it runs: it starts at the first cell, and stops when idle."""
    leased: ClassVar[bool] = False
    """Machines expire unless `renew` is called."""
    pausable: ClassVar[bool] = False
    """`pause`, and an expired lease, keep the machine's memory."""
    pauses_at_deadline: ClassVar[bool] = False
    """`Machine.deadline` is only a pause, after which `attach` gets a new one."""
    runs_setup: ClassVar[bool] = False
    """`create` runs the `--setup` commands itself, so the layer above must not."""
    text_only: ClassVar[bool] = False
    """Stdout passes as text, so the link writes only ASCII lines to it."""
    recycle_after: ClassVar[int | None] = None
    """Bytes of output after which the link moves to a new process, for services that keep a log."""
    lease_command: ClassVar[Sequence[str]] = ()
    """Followed by seconds, it sets a machine's lease from within."""

    def __init__(self, target: Target, host: Host) -> None:
        self.target = target
        self.host = host

    def why_unusable(self) -> str | None:
        """What is missing and how to get it, or None. Instant: imports no SDK and calls no service."""
        return None

    async def engine_problem(self) -> str | None:
        """Like `why_unusable`, but may take seconds to ask an engine on this computer whether it runs."""
        return self.why_unusable()

    def check_options(self) -> None:
        """Refuse what can't be honoured. Extend it to refuse values, such as a `--network` list."""
        honoured = self.options | _SHARED_OPTIONS | (frozenset() if self.local else _REMOTE_OPTIONS)
        for option in self.target.given_options():
            if option not in honoured and not (option == "network" and not self.must_limit_network):
                flags = ", ".join(sorted("--" + name.replace("_", "-") for name in honoured))
                flag = "--" + option.replace("_", "-")
                raise UsageError(f"{self.name} can't honour {flag}. Leave it out; {self.name} takes {flags}.")

    @property
    def must_limit_network(self) -> bool:
        """False also for a list beside `--proxy`, which can be for the proxy alone."""
        return self.target.is_limited and not (self.target.proxy and self.target.allowed_hosts)

    def holds_network_limit(self) -> bool:
        """Whether cells reach no more than `--network` allows. Only then may limited code move here."""
        return "network" in self.options

    def python_command(self, program: str, python: str) -> list[str]:
        """The `argv` that runs `program` with `python`, or else with the first usable Python there."""
        return ["sh", "-c", FIND_PYTHON, "sh", program, python]

    def tags(self, sandbox_id: str) -> dict[str, str]:
        return {ID_TAG: sandbox_id, OWNER_TAG: self.host.owner}

    @abstractmethod
    async def create(self, request: Request) -> Machine:
        """Make a machine on which `spawn` works. Retry passing faults, but never make two.

        After a failure or a cancellation the caller calls `destroy(Machine(request.id))`.
        """

    @abstractmethod
    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        """Start `argv` without a terminal. Raises `SandboxGoneError` if the machine is no more."""

    @abstractmethod
    async def destroy(self, machine: Machine) -> None:
        """End the machine and all that runs on it. Harmless if it is gone or was never made.

        Fabric calls it for a persistent machine only when the user stops that one by its id.
        """

    async def attach(self, machine: Machine) -> None:  # noqa: B027
        """Get ready to `spawn` after a dropped link, a pause, or in another process.

        Resumes a paused machine. Raises `SandboxGoneError`, with the cause if known, for one that is gone.
        """

    async def list(self) -> Sequence[Listing] | None:
        """Every machine with this host's `OWNER_TAG`, or None where the provider can't tell."""
        return None

    async def renew(self, machine: Machine, seconds: float) -> None:  # noqa: B027
        """Let the machine live `seconds` from now, or to its deadline. May update `machine.deadline`."""

    async def pause(self, machine: Machine) -> None:
        """Stop the bill and keep the memory. Called only where `pausable`."""
        raise NotImplementedError

    def keeps_results(self, machine: Machine) -> bool:
        """Whether what a job left is still to be had once the machine's lease has run out."""
        return not self.leased or self.pausable or machine.persistent or bool(self.parking(machine))

    def parking(self, machine: Machine) -> Parking | None:
        """For a job's machine that has a volume and can end itself. It then needs `start_again`."""
        parking = Parking(folder=PARKING_FOLDER, lease_command=[*self.lease_command])
        return parking if machine.handle.get("has_volume") else None

    async def start_again(self, machine: Machine) -> Machine | None:
        """For a job's machine that has ended: one with the same disk or volume, or None if that is gone."""
        return None

    async def pause_after(self, machine: Machine, argv: Sequence[str]) -> None:  # noqa: B027
        """Where the service can do it alone: run `argv` there, and pause the machine once that has ended."""

    async def cover(self, machine: Machine, source: str, paths: Sequence[str]) -> None:  # noqa: B027
        """For a `local` provider: mount the sandbox's file `source` over `paths` there, if it can."""

    def way_to_disk(self, machine: Machine) -> tuple[Target, Machine]:
        """How `gc` reaches a disk that lasts, without `create`, after the sandbox on `machine` has ended."""
        return self.target, machine

    def terminal_command(self, machine: Machine, argv: Sequence[str]) -> Sequence[str] | None:
        """A command on this computer that runs `argv` there in a terminal, for images without Python."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Release connections. Machines live on, and a later call may connect again."""
