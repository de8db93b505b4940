"""The provider's own calls: create, spawn, attach, list, renew, destroy."""

from __future__ import annotations

import asyncio
import base64
import dataclasses
import json
import random
from collections.abc import AsyncIterator
from pathlib import Path

import pytest
import pytest_asyncio

from fabric_kernel.config.target import Target
from fabric_kernel.errors import SandboxGoneError
from fabric_kernel.providers import Machine, Process, Provider, Request, run_to_end
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import targets
from fabric_kernel.sandbox.lifetime.record import new_id


def open_provider(target: Target, workspace: Path, reporter: Reporter | None = None) -> Provider:
    return targets.open_provider(target, workspace, reporter or Reporter())


def new_request() -> Request:
    return Request(new_id())


async def echo(process: Process, data: bytes) -> bytes:
    async def read_back() -> bytes:
        received = bytearray()
        while len(received) < len(data) and (piece := await process.read()):
            received += piece
        return bytes(received)

    return (await asyncio.gather(process.write(data), read_back()))[1]


class MachineContract:
    pytestmark = pytest.mark.asyncio

    @pytest.fixture
    def target(self) -> Target:
        """Override this. Point the provider at its engine or stand-in through the environment."""
        raise NotImplementedError("Give your ProviderContract subclass a `target` fixture.")

    @pytest.fixture(autouse=True)
    def private_home(self, tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setenv("FABRIC_HOME", str(tmp_path_factory.mktemp("home")))

    @pytest_asyncio.fixture
    async def provider(self, target: Target, tmp_path: Path) -> AsyncIterator[Provider]:
        provider = open_provider(target, tmp_path)
        yield provider
        await provider.close()

    @pytest_asyncio.fixture
    async def machine(self, provider: Provider) -> AsyncIterator[Machine]:
        machine = await provider.create(new_request())
        yield machine
        await provider.destroy(machine)

    async def test_a_process_keeps_its_arguments_streams_and_exit_code(
        self, provider: Provider, machine: Machine
    ) -> None:
        assert provider.why_unusable() is None
        awkward = 'it\'s "é" $HOME `x`; 名前\nline'
        script = 'printf %s "$1"; printf problem >&2; exit 7'
        finished = await run_to_end(await provider.spawn(machine, ["sh", "-c", script, "sh", awkward]))
        assert (finished.code, finished.stdout.decode()) == (7, awkward)
        assert b"problem" in finished.stderr

        process = await provider.spawn(machine, ["cat"])
        try:
            # Sent apart, 0x10 and 0x11 are the keys that detach a container client.
            for data in (b"\x10", b"\x11", bytes(range(256)), random.Random(0).randbytes(3 << 20)):
                sent = base64.encodebytes(data) if provider.text_only else data
                assert await echo(process, sent) == sent
        finally:
            await process.close()
            await process.close()

    async def test_another_process_finds_the_machine_until_it_is_destroyed(
        self, provider: Provider, machine: Machine, target: Target, tmp_path: Path
    ) -> None:
        stored = Machine(**json.loads(json.dumps(dataclasses.asdict(machine))))
        other = open_provider(target, tmp_path)
        try:
            await other.attach(stored)
            await other.renew(stored, 120)
            assert (await run_to_end(await other.spawn(stored, ["echo", "there"]))).stdout == b"there\n"
            listed = await other.list()
            if listed is None:
                return
            assert [(entry.machine.id, entry.status) for entry in listed] == [(machine.id, "running")]
            # With the id alone, as after a host that died before it heard the reply to `create`.
            await other.destroy(Machine(machine.id))
            assert not await other.list()
            with pytest.raises(SandboxGoneError):
                await other.attach(stored)
        finally:
            await other.close()
