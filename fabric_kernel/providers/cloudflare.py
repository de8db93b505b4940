"""Cloudflare Sandbox, through the terminal of the bridge Worker that the user has deployed."""

from __future__ import annotations

import base64
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from fabric_kernel.errors import ProviderError, QuotaError, UsageError
from fabric_kernel.providers.contract import ID_TAG, Listing, Machine, Process, Request
from fabric_kernel.providers.file_calls import read_up_to
from fabric_kernel.providers.sdk import SdkProvider
from fabric_kernel.providers.transports import spawn_in_terminal
from fabric_kernel.providers.transports.websocket import WebSocketTerminal

_URL = "CLOUDFLARE_SANDBOX_WORKER_URL"
_IDLE_SECONDS = 600
_UNMARKED = 44
_MARK = '"${HOME:-/tmp}/.fabric-sandbox"'


class _Refusal(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class CloudflareProvider(SdkProvider):
    name = "cloudflare"
    title = "Cloudflare"
    summary = "Cloudflare's sandboxes, through your bridge Worker"
    sdk_module = "aiohttp"  # Cloudflare's own SDK runs only inside Workers.
    keys = ("CLOUDFLARE_SANDBOX_API_KEY",)
    leased = True

    def _why_no_credentials(self) -> str | None:
        # Never from `.env`: a sandbox may have written that, and the key goes to this address.
        if not re.fullmatch(
            r"(https://[\w.-]+|http://(localhost|127\.0\.0\.1))(:\d+)?(/\S*)?", os.environ.get(_URL, "")
        ):
            return f"Set {_URL} to your Worker's https:// address, in the environment that starts Jupyter."
        return super()._why_no_credentials()

    def check_options(self) -> None:
        super().check_options()
        if (self.target.keep_running or 0) > _IDLE_SECONDS:
            raise UsageError(
                "Cloudflare ends a sandbox after ten idle minutes. Give --keep-running 10m or less."
            )

    @functools.cached_property
    def _http(self) -> Any:
        login = {"Authorization": f"Bearer {self.key(self.keys[0])}"}
        return self.sdk.ClientSession(headers=login, trust_env=True)

    def _handle(self, sandbox_id: str) -> str:
        """The bridge takes any id in base32, so a create that is repeated makes no second sandbox."""
        return base64.b32encode(f"{self.host.owner}-{sandbox_id}".encode()).decode().rstrip("=").lower()

    def _url(self, machine: Machine, path: str = "") -> str:
        return f"{os.environ[_URL].rstrip('/')}/v1/sandbox/{machine.handle['id']}{path}"

    async def _request(self, method: str, machine: Machine, path: str = "", body: object = None) -> str:
        async with self._http.request(method, self._url(machine, path), json=body) as response:
            text = (await read_up_to(response.content.iter_any(), 1 << 16)).decode(errors="replace")
        if "capacity_exceeded" in text:
            raise QuotaError(
                "Your Cloudflare Worker runs as many sandboxes as it may. Raise its max_instances."
            )
        if response.status == 404:
            raise ProviderError(f"No bridge Worker answers at {_URL}. Check that address.")
        if response.status >= 400:
            raise _Refusal(response.status, text)
        return text

    async def _run(self, machine: Machine, script: str) -> int:
        events = await self._request("POST", machine, "/exec", {"argv": ["sh", "-c", script]})
        if not (code := re.search(r'^data: \{"exit_code": ?(-?\d+)', events, re.MULTILINE)):
            raise _Refusal(502, events)
        return int(code[1])

    async def _create(self, request: Request) -> Machine:
        machine = self.made(request, self._handle(request.id))
        if await self._run(machine, f": >{_MARK}"):
            raise ProviderError(
                "The user of your Worker's image can't write to its home. Mend the Dockerfile."
            )
        return machine

    async def _attach(self, machine: Machine) -> None:
        # Any call for a sandbox that has ended starts an empty one in its place.
        if await self._run(machine, f"test -e {_MARK} || exit {_UNMARKED}") == _UNMARKED:
            await self._destroy(machine)
            raise self.gone("it was idle for ten minutes, or was deleted")

    async def _spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        await self._attach(machine)
        # A session has one terminal, which outlives its connections. Sessions go with their sandbox: a call
        # to delete one would start a new container if the sandbox had just ended.
        session = f"fabric-{os.urandom(6).hex()}"
        url = self._url(machine, f"/pty?shell=/bin/sh&session={session}")
        terminal = await WebSocketTerminal.open(url, binary=True, headers=self._http.headers)
        return await spawn_in_terminal(terminal, argv, self.target)

    async def _find(self, tags: dict[str, str]) -> Sequence[Listing]:
        return [self.listing(tags, {"id": self._handle(tags[ID_TAG])}, "running")]

    async def list(self) -> None:
        """The bridge can't list its sandboxes."""

    async def _renew(self, machine: Machine, seconds: int) -> None:
        self.note_short_lease(seconds, _IDLE_SECONDS, "deletes a sandbox, with its files,")
        await self._run(machine, "true")

    async def _destroy(self, machine: Machine) -> None:
        await self._request("DELETE", machine)

    async def close(self) -> None:
        if http := vars(self).pop("_http", None):
            await http.close()

    def _status_of(self, error: Exception) -> int | None:
        return getattr(error, "status", None)
