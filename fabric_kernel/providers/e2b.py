"""E2B: microVMs that pause, with their memory, when the lease runs out."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Sequence
from typing import Any

from fabric_kernel.errors import ProviderError
from fabric_kernel.providers.contract import LEASE_SECONDS, Listing, Machine, Process, Request
from fabric_kernel.providers.e2b_templates import Templates
from fabric_kernel.providers.file_calls import FileCalls, read_up_to
from fabric_kernel.providers.sdk import PAUSED_RETENTION, Output, SdkProcess, SdkProvider

_HOUR = 3600
_PAST_EVERY_PLAN = 25 * _HOUR
_CALL_SECONDS = 20
_CREATE_SECONDS = 60
_SLOW_CALL_SECONDS = 300
"""For a pause, which takes longer the more memory there is, for a reboot, and for an upload."""


class E2BProvider(SdkProvider, FileCalls):
    name = "e2b"
    title = "E2B"
    summary = "E2B's cloud sandboxes"
    sdk_module = "e2b_code_interpreter"
    keys = ("E2B_API_KEY",)
    options = frozenset({"image", "cpus", "memory", "network"})
    leased = pausable = pauses_at_deadline = text_only = True

    _sandbox: Any = None

    @property
    def _auth(self) -> dict[str, Any]:
        return {
            "api_key": self.key("E2B_API_KEY"),
            "retries": 2,  # Only the SDK's own retries see a `Retry-After`.
            # Over HTTP/2 all calls share one connection, which the SDK keeps after the network has changed.
            "http_version": "1.1",
            "request_timeout": _CALL_SECONDS,
        }

    @property
    def _patient_auth(self) -> dict[str, Any]:
        return self._auth | {"request_timeout": _SLOW_CALL_SECONDS}

    async def _template(self) -> tuple[str | None, dict[str, int]]:
        """The template to start from, and the size to ask of it."""
        if not (self.target.cpus or self.target.memory):
            return self.target.image, {}
        try:
            name, size = await Templates(self.sdk, self._auth, self.host.reporter).for_target(self.target)
        except self.sdk.BuildException as error:
            fix = "Check --image, and that your plan allows those --cpus and --memory."
            raise ProviderError(
                f"E2B can't build a template of that size: {self.detail(error)}. {fix}"
            ) from None
        return name, size._asdict()

    async def _create(self, request: Request) -> Machine:
        lease = math.ceil(request.lease)
        template, size = await self._template()
        retention = {} if request.is_job else {"paused_retention": PAUSED_RETENTION}
        try:
            sandbox = await self.sdk.AsyncSandbox.create(
                template,
                timeout=min(lease, _HOUR),
                metadata=self.tags(request.id),
                network=self._network(),
                lifecycle={"on_timeout": "pause", "auto_resume": False, **retention},
                idempotency_key=request.id,
                **size,
                **self._auth | {"request_timeout": _CREATE_SECONDS},
            )
        except self.sdk.SandboxException as error:
            if error.status_code == 404:
                fix = "--image takes the name of an E2B template; `e2b template list` shows yours."
                raise self.unknown_image(template, error, fix) from None
            raise
        self._sandbox, machine = sandbox, self.made(request, sandbox.sandbox_id)
        await self._learn_deadline(machine, lease)
        return machine

    def _network(self) -> dict[str, Any]:
        rules: dict[str, Any] = {"allow_public_traffic": False}
        if not self.network_is_open:
            rules["deny_out"] = [self.sdk.ALL_TRAFFIC]
            if allowed := [entry for entries in self.allow_list for entry in entries]:
                rules["allow_out"] = allowed
        return rules

    async def _learn_deadline(self, machine: Machine, lease: int) -> None:
        """The plan limits each run, from its start or resume. E2B names the limit only in a refusal."""
        sandbox_id = machine.handle["id"]
        if "longest_run" not in machine.handle:
            try:
                await self.sdk.AsyncSandbox.connect(sandbox_id, timeout=_PAST_EVERY_PLAN, **self._auth)
                machine.handle["longest_run"] = None
            except self.sdk.SandboxException as error:
                if error.status_code != 400:
                    raise
                hours = re.search(r"(\d+) hour", str(error))
                machine.handle["longest_run"] = int(hours[1]) * _HOUR if hours else None
            finally:
                await self._renew(machine, lease)
        if longest_run := machine.handle["longest_run"]:
            info = await self.sdk.AsyncSandbox.get_info(sandbox_id, **self._auth)
            machine.deadline = info.started_at.timestamp() + longest_run

    async def _attach(self, machine: Machine) -> None:
        lease = int(LEASE_SECONDS)
        try:
            self._sandbox = await self.sdk.AsyncSandbox.connect(
                machine.handle["id"], timeout=lease, **self._auth
            )
        except self.sdk.GuestUnresponsiveException:
            self._sandbox = await self._reboot(machine, lease)
        await self._learn_deadline(machine, lease)

    async def _reboot(self, machine: Machine, lease: int) -> Any:
        """Boot a sandbox that hung before it was paused from its disk, so that its files can come home."""
        try:
            sandbox = await self.sdk.AsyncSandbox.connect(
                machine.handle["id"], timeout=lease, on_resume="reboot", **self._patient_auth
            )
        except self.sdk.SandboxException as error:
            if self._status_of(error) not in (400, 403):
                raise
            raise self.gone("it hung before it was paused, and E2B refuses to resume or reboot it") from None
        self.host.reporter.warn(
            f"Sandbox {machine.id} hung before E2B paused it, and had to be rebooted. "
            "Its kernel and variables are lost; its files are still there."
        )
        return sandbox

    async def _get(self, machine: Machine) -> Any:
        if self._sandbox is None or self._sandbox.sandbox_id != machine.handle["id"]:
            await self._attach(machine)
        return self._sandbox

    async def write_file(self, machine: Machine, path: str, data: bytes) -> None:
        async def write(found: Machine) -> None:
            await (await self._get(found)).files.write(path, data, request_timeout=_SLOW_CALL_SECONDS)

        await self._call_on(machine, write, delays=())

    async def read_file(self, machine: Machine, path: str, limit: int) -> bytes:
        async def read(found: Machine) -> bytes:
            async with await (await self._get(found)).files.read(path, format="stream") as pieces:
                return await read_up_to(pieces, limit)

        return await self._call_on(machine, read, delays=())

    async def _spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        try:
            return await self._start((await self._get(machine)).commands, argv)
        except self.sdk.SandboxNotRunningException:
            await self._attach(machine)  # Resumes a paused sandbox, and raises for one that is gone.
            return await self._start(self._sandbox.commands, argv)

    async def _start(self, commands: Any, argv: Sequence[str]) -> Process:
        output = Output()
        command = await commands.run(
            "exec " + shlex.join(argv),
            shell=["/bin/sh", "-c"],
            background=True,
            stdin=True,
            timeout=0,
            retain_output=False,
            on_stdout=output.stdout.put,
            on_stderr=output.stderr.put,
        )
        stdin = commands.stream_input(command.pid, timeout=0)

        async def receive(_: Output) -> int:
            try:
                return (await command.wait()).exit_code
            except self.sdk.CommandExitException as failure:
                return failure.exit_code
            finally:
                await command.disconnect()

        async def hang_up() -> None:
            try:
                await stdin.close()
            finally:
                await command.close_stdin()

        return SdkProcess(receive=receive, send=stdin.send, hang_up=hang_up, output=output)

    async def _find(self, tags: dict[str, str]) -> Sequence[Listing]:
        pages = self.sdk.AsyncSandbox.list(query=self.sdk.SandboxQuery(metadata=tags), **self._auth)
        found = []
        while pages.has_next:
            for info in await pages.next_items():
                found.append(self.listing(info.metadata, {"id": info.sandbox_id}, info.state.value))
        return found

    async def _renew(self, machine: Machine, seconds: int) -> None:
        seconds = min(seconds, machine.handle.get("longest_run") or seconds)
        try:
            await self.sdk.AsyncSandbox.set_timeout(machine.handle["id"], seconds, **self._auth)
        except self.sdk.SandboxNotFoundException:
            # E2B says the same of a paused sandbox, whose clock stands still until `attach`.
            await self.sdk.AsyncSandbox.get_info(machine.handle["id"], **self._auth)

    async def _pause(self, machine: Machine) -> None:
        await self.sdk.AsyncSandbox.pause(machine.handle["id"], **self._patient_auth)

    async def _destroy(self, machine: Machine) -> None:
        await self.sdk.AsyncSandbox.kill(machine.handle["id"], **self._auth)

    def _status_of(self, error: Exception) -> int | None:
        if "maximum number of concurrent" in str(error):
            return 402
        statuses = {
            self.sdk.AuthenticationException: 401,
            self.sdk.SandboxNotFoundException: 404,
            self.sdk.RateLimitException: 429,
            self.sdk.ServiceBusyException: 503,
            self.sdk.InvalidArgumentException: 400,
            self.sdk.GuestUnresponsiveException: 400,
        }
        status = statuses.get(type(error)) or getattr(error, "status_code", None)
        # A conflict is a create, pause or resume that is still under way.
        return 503 if status == 409 else status
