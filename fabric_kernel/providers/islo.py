"""islo: microVMs that run only one-shot commands, and pause when none has come for a while."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import time
from collections.abc import Sequence
from typing import Any

from fabric_kernel.errors import FabricError, ProviderError, SandboxGoneError, UsageError
from fabric_kernel.providers.contract import ID_TAG, JOB_SECONDS, Listing, Machine, Process, Request
from fabric_kernel.providers.file_calls import FileCalls, read_up_to
from fabric_kernel.providers.processes import Finished
from fabric_kernel.providers.sdk import PAUSED_RETENTION, SdkProvider
from fabric_kernel.providers.transports import spawn_by_commands

_START_SECONDS = 600
_ENDED = ("stopped", "failed", "deleted")
_POLL_SECONDS = (0.01, 0.25)
_ONCE = {"max_retries": 0}
_IN_BACKGROUND = ("sh", "-c", 'trap "" HUP; "$@" </dev/null >/dev/null 2>&1 &', "sh")
# A repeated delivery has the same id, so it does not pause a sandbox that a host has resumed.
_CALL_WEBHOOK = """
import subprocess, time, urllib.request
subprocess.run(argv)
headers = {"Authorization": "Bearer " + token, "X-Delivery": "end", "Content-Type": "application/json"}
for _ in range(10):
    try: urllib.request.urlopen(urllib.request.Request(url, b"{}", headers), timeout=30); break
    except OSError: time.sleep(30)
"""


class IsloProvider(SdkProvider, FileCalls):
    name = title = sdk_module = "islo"
    summary = "islo's cloud sandboxes"
    keys = ("ISLO_API_KEY",)
    options = frozenset({"image", "cpus", "memory", "network"})
    leased = pausable = True

    @functools.cached_property
    def _http(self) -> Any:
        import httpx

        return httpx.AsyncClient(timeout=60)

    @functools.cached_property
    def _client(self) -> Any:
        return self.sdk.AsyncIslo(api_key=self.key("ISLO_API_KEY"), httpx_client=self._http)

    @property
    def _sandboxes(self) -> Any:
        return self._client.sandboxes

    def check_options(self) -> None:
        super().check_options()
        if self.target.allowed_hosts and self.must_limit_network:
            raise UsageError("islo takes no list in --network. Add --proxy, which holds the list.")

    def _name(self, sandbox_id: str) -> str:
        """islo has no tags, so the name holds them."""
        return f"fabric-{self.host.owner}-{sandbox_id}"

    async def _create(self, request: Request) -> Machine:
        lease, name = math.ceil(request.lease), self._name(request.id)
        wanted = {"image": self.target.image, "vcpus": self.whole_cpus, "memory_mb": self.memory_mib}
        machine = self.made(request, name)
        if request.is_job:  # The lease can't be changed later.
            limit = math.ceil(self.target.keep_running or self.target.ttl or JOB_SECONDS)
            lifecycle = {"pause_after_idle": limit + lease}
        else:
            machine.handle["idle"], machine.deadline = lease, time.time() + PAUSED_RETENTION
            lifecycle = {"pause_after_idle": lease, "delete_after": PAUSED_RETENTION}
        try:
            await self._sandboxes.create_sandbox(
                name=name,
                internet_enabled=self.network_is_open,
                lifecycle=lifecycle,
                request_options=_ONCE,
                **{option: value for option, value in wanted.items() if value},
            )
        except Exception as error:
            if self._status_of(error) in (400, 404, 422) and "image" in self.detail(error).lower():
                raise self.unknown_image(self.target.image, error, "Check its name.") from None
            if self._status_of(error) != 409:  # An earlier try made it.
                raise
        if (state := await self._settle(name)) != "running":
            raise ProviderError(f"islo could not start the sandbox: it is '{state}'. Check --image.")
        return machine

    async def _settle(self, name: str, ends: Sequence[str] = ("running", "paused", *_ENDED)) -> str:
        async with asyncio.timeout(_START_SECONDS):
            while (
                state := (await self._sandboxes.get_sandbox(name, request_options=_ONCE)).status
            ) not in ends:
                await asyncio.sleep(0.5)
        return str(state)

    async def _attach(self, machine: Machine) -> None:
        if (state := await self._settle(name := machine.handle["id"])) == "paused":
            await self._sandboxes.resume_sandbox(name, request_options=_ONCE)
            state = await self._settle(name, ("running", *_ENDED))
        if state != "running":
            raise self.gone(f"its state is '{state}'")

    async def _spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        sandboxes, name = self._sandboxes, machine.handle["id"]

        async def run(command: Sequence[str]) -> Finished:
            started = await sandboxes.exec_in_sandbox(name, command=command, request_options=_ONCE)
            pause, longest = _POLL_SECONDS
            while (result := await sandboxes.get_exec_result(name, started.exec_id)).exit_code is None:
                if result.status in ("failed", "timeout"):
                    return Finished(1, b"", result.stderr.encode())
                await asyncio.sleep(pause := min(pause * 1.5, longest))
            return Finished(result.exit_code, result.stdout.encode(), result.stderr.encode())

        return await spawn_by_commands(run, argv, self.target)

    async def write_file(self, machine: Machine, path: str, data: bytes) -> None:
        async def write(found: Machine) -> None:
            await self._sandboxes.upload_file(found.handle["id"], path=path, file=data, request_options=_ONCE)

        await self._call_on(machine, write, delays=())

    async def read_file(self, machine: Machine, path: str, limit: int) -> bytes:
        async def read(found: Machine) -> bytes:
            async with contextlib.aclosing(
                self._sandboxes.download_file(found.handle["id"], path=path)
            ) as file:
                return await read_up_to(file, limit)

        return await self._call_on(machine, read, delays=())

    async def _find(self, tags: dict[str, str]) -> Sequence[Listing]:
        prefix, found, cursor = self._name(tags.get(ID_TAG, "")), [], None
        while True:
            page = await self._sandboxes.list_sandboxes(
                name_prefix=prefix, cursor=cursor, request_options=_ONCE
            )
            for each in (
                each for each in page.items if each.name.startswith(prefix) and each.status != "deleted"
            ):
                status = "stopped" if each.status in _ENDED else each.status
                found.append(
                    self.listing({ID_TAG: each.name.removeprefix(self._name(""))}, {"id": each.name}, status)
                )
            if not (cursor := page.next_cursor):
                return found

    async def _renew(self, machine: Machine, seconds: int) -> None:
        # The link's own commands restart the idle clock.
        self.note_short_lease(seconds, machine.handle.get("idle", seconds), "pauses a sandbox")

    async def _pause(self, machine: Machine) -> None:
        if await self._settle(machine.handle["id"]) == "running":
            await self._sandboxes.pause_sandbox(machine.handle["id"], request_options=_ONCE)

    async def pause_after(self, machine: Machine, argv: Sequence[str]) -> None:
        """Through a webhook, whose token can do nothing but pause this sandbox."""

        async def arrange(found: Machine) -> None:
            name, token = found.handle["id"], os.urandom(16).hex()
            await self._delete_webhooks(name)  # An earlier try may have made one.
            webhook = await self._client.webhooks.create_incoming_webhook(
                name=name,
                auth={"auth_type": "bearer_static", "token": {"name": name, "value": token}},
                idempotency={"source": "header", "name": "X-Delivery"},
                target={"target_type": "fixed_sandbox_name", "sandbox_name": name},
                rules=[{"actions": [{"action_type": "pause_sandbox"}]}],
                request_options=_ONCE,
            )
            program = f"argv, url, token = {[*argv]!r}, {webhook.receiver_url!r}, {token!r}{_CALL_WEBHOOK}"
            command = [*_IN_BACKGROUND, *self.python_command(program, self.target.python or "")]
            await self._sandboxes.exec_in_sandbox(name, command=command, request_options=_ONCE)

        try:
            if self.network_is_open:
                await self._call_on(machine, arrange)
        except FabricError as error:
            cause = "islo offers no webhooks." if isinstance(error, SandboxGoneError) else error
            self.host.reporter.notice(f"The job can't pause its sandbox while this computer is off. {cause}")

    async def _delete_webhooks(self, name: str) -> None:
        for webhook in await self._client.webhooks.list_incoming_webhooks(request_options=_ONCE):
            if webhook.name == name:
                await self._client.webhooks.delete_incoming_webhook(webhook.id, request_options=_ONCE)

    async def _destroy(self, machine: Machine) -> None:
        if "idle" not in machine.handle:  # It is a job's, or was only found in the list.
            with contextlib.suppress(FabricError):  # A webhook costs nothing, and a sandbox does.
                await self._call(lambda: self._delete_webhooks(machine.handle["id"]), delays=())
        await self._sandboxes.delete_sandbox(machine.handle["id"], request_options=_ONCE)

    async def close(self) -> None:
        vars(self).pop("_client", None)
        if http := vars(self).pop("_http", None):
            await http.aclose()

    def detail(self, error: Exception) -> str:
        body = getattr(error, "body", None)  # The error's own text lists every header.
        message = body.get("message") if isinstance(body, dict) else getattr(body, "message", body)
        return super().detail(Exception(message) if message else error)

    def _status_of(self, error: Exception) -> int | None:
        # The exchange of the key for a token fails with httpx's own error.
        status = getattr(getattr(error, "response", error), "status_code", None)
        return self.rate_limit_or_quota(Exception(self.detail(error))) if status == 429 else status
