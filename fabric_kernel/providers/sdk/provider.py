"""The base of providers that call an SDK: keys, a late import, retries and errors."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import ipaddress
import math
import re
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, ClassVar, TypeVar

from fabric_kernel.config.target import Target
from fabric_kernel.errors import (
    AuthError,
    FabricError,
    ProviderError,
    QuotaError,
    SandboxGoneError,
    TransientError,
    UnavailableError,
)
from fabric_kernel.providers.contract import (
    ID_TAG,
    OWNER_TAG,
    Host,
    Listing,
    Machine,
    Process,
    Provider,
    Request,
)
from fabric_kernel.providers.retry import DELAYS, RateLimitError, with_retries
from fabric_kernel.reporter import format_duration

T = TypeVar("T")

PAUSED_RETENTION = 7 * 24 * 3600
"""Seconds for which a service should keep a paused sandbox that nobody comes back to."""

_LOOK_AGAIN_DELAYS = (0.5, 1.0, 2.0)
_DETAIL_LENGTH = 300


def _installed(module: str) -> bool:
    """Unlike `find_spec`, this imports no parent package."""
    package, *children = module.split(".")
    spec = find_spec(package)
    if spec is None or not children:
        return spec is not None
    return PathFinder.find_spec(children[0], spec.submodule_search_locations) is not None


class SdkProvider(Provider):
    """Subclasses write the underscored calls, which may use `sdk` freely and let its errors through.

    Each but `_spawn` is called again after a passing fault, so it must be safe to repeat.
    """

    billed = True
    title: ClassVar[str]
    sdk_module: ClassVar[str]
    keys: tuple[str, ...]
    """The variables that hold the credentials."""

    def __init__(self, target: Target, host: Host) -> None:
        super().__init__(target, host)
        self.sdk: Any = None
        self._unfinished: dict[str, dict[str, Any]] = {}
        """The handles of sandboxes that the service has made, but whose start has not succeeded."""
        self._unanswered: set[str] = set()
        """The ids of sandboxes whose create call got no reply, and may yet take effect."""
        self._unauthorized: set[str] = set()
        """The ids of sandboxes whose create call failed for want of a key or an SDK."""
        self._told_of_short_lease = False

    @abstractmethod
    async def _create(self, request: Request) -> Machine: ...

    @abstractmethod
    async def _attach(self, machine: Machine) -> None: ...

    @abstractmethod
    async def _spawn(self, machine: Machine, argv: Sequence[str]) -> Process: ...

    @abstractmethod
    async def _find(self, tags: dict[str, str]) -> Sequence[Listing]: ...

    @abstractmethod
    async def _destroy(self, machine: Machine) -> None: ...

    async def _renew(self, machine: Machine, seconds: int) -> None:
        """Renew the lease. Called only where `leased`."""

    async def _pause(self, machine: Machine) -> None:
        """Pause the sandbox. Called only where `pausable`."""
        raise NotImplementedError

    @abstractmethod
    def _status_of(self, error: Exception) -> int | None:
        """The HTTP status that an SDK's error amounts to: 402 for a quota, None if no reply came."""

    def _retry_after(self, error: Exception) -> float | None:
        """The seconds in the `Retry-After` of a rate limit, where the SDK does not wait for them itself."""
        return None

    def made(self, request: Request, service_id: str) -> Machine:
        """Note a new sandbox's id at once, so that `destroy` needs no search if its start fails."""
        self._unfinished[request.id] = {"id": service_id}
        return Machine(request.id, {"id": service_id})

    def note_short_lease(self, seconds: int, longest: int, fate: str) -> None:
        """For a service whose idle limit is fixed: say so when a lease is asked for that exceeds it."""
        if seconds > longest and not self._told_of_short_lease:
            self._told_of_short_lease = True
            self.host.reporter.notice(
                f"{self.title} {fate} once nobody has been attached to it for {format_duration(longest)}, "
                "even in the middle of a cell. Fabric can't put that off."
            )

    def why_unusable(self) -> str | None:
        if not _installed(self.sdk_module):
            return f"{self.title}'s SDK is not installed. {self._how_to_install}"
        return self._why_no_credentials()

    def _why_no_credentials(self) -> str | None:
        for name in self.keys:
            key = self.key(name)
            if not key:
                return self.host.secrets.how_to_set(name)
            if not (key.isascii() and key.isprintable()):
                return f"{name} holds characters that no key has. Copy it again from {self.title}."
        return None

    @property
    def _how_to_install(self) -> str:
        return f"Run: pip install 'fabric-kernel[{self.name}]'"

    async def create(self, request: Request) -> Machine:
        self.host.reporter.progress(f"Starting a sandbox on {self.title}")
        try:
            machine = await self._call(lambda: self._create(request))
        except (TransientError, asyncio.CancelledError):
            if self.sdk is not None:
                self._unanswered.add(request.id)
            raise
        except (AuthError, UnavailableError):
            self._unauthorized.add(request.id)
            raise
        self._unfinished.pop(request.id, None)
        return machine

    async def attach(self, machine: Machine) -> None:
        await self._call_on(machine, self._attach)

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        # A start whose reply was lost may have run, so only the caller can decide to repeat it.
        return await self._call_on(machine, lambda found: self._spawn(found, argv), delays=())

    async def renew(self, machine: Machine, seconds: float) -> None:
        await self._call_on(machine, lambda found: self._renew(found, max(1, math.ceil(seconds))))

    async def pause(self, machine: Machine) -> None:
        await self._call_on(machine, self._pause)

    async def list(self) -> Sequence[Listing] | None:
        return await self._call(lambda: self._find({OWNER_TAG: self.host.owner}))

    async def destroy(self, machine: Machine) -> None:
        # After a create without a valid key or SDK, the clean-up fails alike, and has nothing to remove.
        refusals = (AuthError, UnavailableError) if machine.id in self._unauthorized else ()
        with contextlib.suppress(SandboxGoneError, *refusals):
            await self._call_on(machine, self._destroy)

    async def _call_on(
        self, machine: Machine, action: Callable[[Machine], Awaitable[T]], delays: Sequence[float] = DELAYS
    ) -> T:
        if not machine.handle:
            machine.handle = await self._look_up(machine.id)
        return await self._call(lambda: action(machine), delays)

    async def _look_up(self, sandbox_id: str) -> dict[str, Any]:
        if sandbox_id in self._unfinished:
            return self._unfinished[sandbox_id]
        # A create that got no answer may still be at work, and searches can lag behind it.
        for delay in (0.0, *(_LOOK_AGAIN_DELAYS if sandbox_id in self._unanswered else ())):
            await asyncio.sleep(delay)
            if found := await self._call(lambda: self._find(self.tags(sandbox_id))):
                return found[0].machine.handle
        raise self.gone()

    async def _call(self, action: Callable[[], Awaitable[T]], delays: Sequence[float] = DELAYS) -> T:
        async def attempt() -> T:
            try:
                await self._load_sdk()
                return await action()
            except FabricError:
                raise
            except Exception as error:
                raise self._translate(error) from None  # The SDK's own message may hold the key.

        return await with_retries(attempt, delays)

    async def _load_sdk(self) -> None:
        if self.sdk is not None:
            return
        if reason := self.why_unusable():
            raise (AuthError if reason == self._why_no_credentials() else UnavailableError)(reason)
        try:
            # An import takes a second or two, during which output and interrupts must still flow.
            self.sdk = await asyncio.to_thread(importlib.import_module, self.sdk_module)
        except Exception as error:
            problem = f"{self.title}'s SDK fails to load: {self.detail(error)}."
            raise UnavailableError(f"{problem} {self._how_to_install} --upgrade") from error

    def _translate(self, error: Exception) -> FabricError:
        status, detail, names = self._status_of(error), self.detail(error), ", ".join(self.keys)
        if status == 401:
            return AuthError(
                f"{self.title} refused {names}. Set a valid key in the environment that starts Jupyter, "
                f"or in {self.host.secrets.env_file}."
            )
        if status == 403:
            return AuthError(f"{self.title} refused: {detail}. Check what {names} may do.")
        if status == 402:
            return QuotaError(
                f"Your {self.title} account is at a limit: {detail}. Stop a sandbox (`fabric list` shows "
                "them), or raise the limit."
            )
        if status in (404, 410):
            return self.gone()
        if status is None and isinstance(error, TypeError | ValueError | LookupError | AttributeError):
            return ProviderError(f"{self.title}'s SDK failed: {detail}. {self._how_to_install} --upgrade")
        if status is None:
            return TransientError(f"Can't reach {self.title}: {detail}. Check the network, and try again.")
        if status == 429:
            refusal = RateLimitError(f"{self.title} asks for fewer calls: {detail}. Try again in a minute.")
            refusal.retry_after = self._retry_after(error) or 0.0
            return refusal
        if status == 408 or status >= 500:
            return TransientError(f"{self.title} is failing or busy: {detail}. Try again in a moment.")
        return ProviderError(f"{self.title} refused: {detail}.")

    def key(self, name: str) -> str:
        return (self.host.secrets.get(name) or "").strip()

    def detail(self, error: Exception) -> str:
        """The error's text on one short line, without any key."""
        text = str(error) or type(error).__name__
        for name in self.keys:
            if key := self.key(name):
                text = text.replace(key, f"<{name}>")
        return " ".join(text.split())[:_DETAIL_LENGTH].rstrip(".")

    @staticmethod
    def rate_limit_or_quota(error: Exception) -> int:
        """429 for a rate limit and 402 for a quota, on a service that gives both the same code."""
        return 429 if re.search(r"\brate.?limit\b|too many requests", str(error), re.IGNORECASE) else 402

    def gone(self, cause: str = "it expired or was deleted") -> SandboxGoneError:
        return SandboxGoneError(f"The sandbox is no longer on {self.title}: {cause}.")

    def unknown_image(self, image: str | None, error: Exception, fix: str) -> ProviderError:
        return ProviderError(f"{self.title} can't use the image '{image}': {self.detail(error)}. {fix}")

    def listing(self, tags: Mapping[str, str] | None, handle: dict[str, Any], status: str) -> Listing:
        return Listing(Machine((tags or {}).get(ID_TAG, handle["id"]), handle), status)

    @property
    def allow_list(self) -> tuple[Sequence[str], Sequence[str]]:
        """The domains and the CIDRs of `--network LIST`. A bare address becomes a CIDR."""
        domains, cidrs = [], []
        for entry in self.target.network if isinstance(self.target.network, tuple) else ():
            try:
                cidrs.append(str(ipaddress.ip_network(entry, strict=False)))
            except ValueError:
                domains.append(entry)
        return domains, cidrs

    @property
    def network_is_open(self) -> bool:
        return self.target.network in (None, True)

    @property
    def memory_mib(self) -> int | None:
        return math.ceil(self.target.memory / 2**20) if self.target.memory else None

    @property
    def whole_cpus(self) -> int | None:
        return math.ceil(self.target.cpus) if self.target.cpus else None
