"""The contract suite plus what every provider on an SDK must do when its service misbehaves."""

import asyncio
import base64
import dataclasses
import random
import sys
import time

import pytest

from fabric_kernel.common.requests import commands as commands_requests
from fabric_kernel.common.wire.commands import STDIN
from fabric_kernel.config.target import Target
from fabric_kernel.errors import (
    AuthError,
    ProviderError,
    QuotaError,
    SandboxGoneError,
    TransientError,
    UnavailableError,
)
from fabric_kernel.link import Destination, Link
from fabric_kernel.providers import Machine, run_to_end
from fabric_kernel.testing import ProviderContract
from fabric_kernel.testing.machines import echo, new_request, open_provider
from tests.support.network import live
from tests.support.notebook import WAIT
from tests.support.standins.service import KEY, PAGE_SIZE, UNKNOWN_IMAGE


async def say(provider, machine, script):
    return (await run_to_end(await provider.spawn(machine, ["sh", "-c", script]))).stdout.decode().strip()


class SdkContract(ProviderContract):
    name: str
    stand_in: type
    key_name: str

    @pytest.fixture
    def service(self, monkeypatch):
        if live(self.name):
            pytest.skip("steers the stand-in")
        with self.stand_in().running(monkeypatch) as service:
            yield service

    @pytest.fixture
    def target(self, request):
        if not live(self.name):
            request.getfixturevalue("service")
        return Target(self.name)

    @pytest.fixture
    async def create_with(self, service, target, tmp_path):
        """Makes a sandbox with these options, and returns the stand-in's side of it."""
        opened = []

        async def create(**options):
            opened.append(open_provider(dataclasses.replace(target, **options), tmp_path))
            opened[-1].check_options()
            await opened[-1].create(new_request())
            return service.live[-1]

        yield create
        for provider in opened:
            await provider.close()

    async def test_a_missing_key_is_named_with_both_places_for_it(
        self, service, provider, monkeypatch, tmp_path
    ):
        monkeypatch.delenv(self.key_name)
        reason = provider.why_unusable()
        assert self.key_name in reason and "environment" in reason and str(tmp_path / ".env") in reason
        with pytest.raises(AuthError) as refusal:
            await provider.create(new_request())
        assert str(refusal.value) == reason
        assert not service.calls

        (tmp_path / ".env").write_text(f"{self.key_name}={KEY}\n")
        await provider.create(new_request())
        assert len(service.live) == 1

    @pytest.mark.parametrize("key", ["wrong-secret", "two\nlines-secret", "ключ-secret"])
    async def test_a_wrong_key_is_named_but_never_shown(self, service, provider, monkeypatch, key):
        monkeypatch.setenv(self.key_name, key)
        request = new_request()
        with pytest.raises(AuthError, match=self.key_name) as refusal:
            await provider.create(request)
        await provider.destroy(Machine(request.id))
        with pytest.raises(AuthError):
            await provider.destroy(Machine("fab-made-earlier"))
        assert "-secret" not in str(refusal.value)
        assert not service.live

    async def test_a_missing_extra_names_the_install_command(self, service, provider, monkeypatch):
        monkeypatch.setitem(sys.modules, provider.sdk_module.partition(".")[0], None)
        assert f"pip install 'fabric-kernel[{self.name}]'" in provider.why_unusable()
        with pytest.raises(UnavailableError, match="pip install"):
            await provider.create(new_request())

    async def test_a_quota_is_named(self, service, provider):
        service.quota = 0
        with pytest.raises(QuotaError, match="20"):
            await provider.create(new_request())

    async def test_an_unknown_image_is_named_and_leaves_nothing(self, service, create_with):
        with pytest.raises(ProviderError, match=f"can't use the image '{UNKNOWN_IMAGE}'"):
            await create_with(image=UNKNOWN_IMAGE)
        assert not service.live

    async def test_passing_faults_and_a_lost_reply_make_one_sandbox(self, service, provider):
        service.faults, service.lost_create_replies = [429, 503], 1
        machine = await provider.create(new_request())
        assert (service.faults, service.lost_create_replies, len(service.boxes)) == ([], 0, 1)
        assert await say(provider, machine, "echo up") == "up"
        service.faults = [500]
        await provider.destroy(machine)
        assert not service.live

    async def test_a_lasting_fault_ends_in_an_error(self, service, provider):
        service.faults = [500] * 1000
        with pytest.raises(TransientError, match=provider.title):
            await provider.create(new_request())

    async def test_an_interrupted_create_leaves_nothing(self, service, provider):
        request, loop = new_request(), asyncio.get_running_loop()
        creating = asyncio.ensure_future(provider.create(request))
        service.on_create = lambda: loop.call_soon_threadsafe(creating.cancel)
        with pytest.raises(asyncio.CancelledError):
            await creating
        await provider.destroy(Machine(request.id))
        assert len(service.boxes) == 1 and not service.live

    async def test_the_list_has_every_page_and_only_this_owners_sandboxes(self, service, provider):
        made = [(await provider.create(new_request())).id for _ in range(PAGE_SIZE + 2)]
        service.live[0].tags["fabric-owner"] = "a-teammate"
        assert sorted(entry.machine.id for entry in await provider.list()) == sorted(made[1:])
        await provider.destroy(Machine(made[0]))
        assert len(service.live) == len(made)

    async def test_a_cut_stream_never_skips_or_repeats_output(self, service, provider, machine):
        counter = "read line; i=0; while [ $i -lt 300 ]; do echo $i; i=$((i+1)); sleep 0.002; done"
        process = await provider.spawn(machine, ["sh", "-c", counter])
        await process.write(b"go\n")
        first = await process.read()
        service.cut_streams()
        rest = b""
        while piece := await process.read():
            rest += piece
        await process.close()
        assert first and "".join(f"{i}\n" for i in range(300)).encode().startswith(first + rest)
        await provider.attach(machine)
        assert await say(provider, machine, "echo again") == "again"

    async def test_closing_ends_the_input_and_spares_the_background(
        self, service, provider, machine, monkeypatch
    ):
        monkeypatch.setattr("fabric_kernel.providers.sdk.process.GRACE_SECONDS", WAIT)
        script = "mkfifo done; setsid sleep 600 >/dev/null 2>&1 </dev/null & cat; echo $! >done"
        process = await provider.spawn(machine, ["sh", "-c", script])
        assert await echo(process, b"ready\n") == b"ready\n"
        await process.close()
        assert await say(provider, machine, 'kill -0 "$(cat done)" && echo alive') == "alive"
        with pytest.raises(TransientError):
            await process.write(b"late\n")

    async def test_the_link_loses_no_byte_to_a_cut_or_a_pause(self, service, provider, machine):
        link = Link(provider, machine, Destination())
        await link.open()
        try:
            with link.channel(commands_requests.run, argv=["cat"]) as cat:
                for fault in (
                    service.cut_streams,
                    service.expire if provider.pausable else service.cut_streams,
                ):
                    sent, received = random.Random(0).randbytes(500_000), b""
                    await cat.send(STDIN + sent)
                    while len(received) < len(sent):
                        piece = (await cat.receive())[1:]
                        if not received:
                            fault()
                        received += piece
                    assert received == sent
            assert await link.call(commands_requests.run, argv=["sh", "-c", "exit 3"]) == 3
        finally:
            await link.close()

    async def test_a_lease_is_short_and_renewed(self, service, provider, machine):
        (sandbox,) = service.live
        assert sandbox.expires == pytest.approx(time.time() + 300, abs=60)
        for _ in range(2):
            await provider.renew(machine, 1200)
            assert sandbox.expires == pytest.approx(time.time() + 1200, abs=60)

    async def test_expiry_pauses_where_it_can_and_else_says_gone(self, service, provider, machine):
        daemon = await say(provider, machine, "setsid sleep 600 >/dev/null 2>&1 </dev/null & echo $!")
        service.expire()
        if not provider.pausable:
            with pytest.raises(SandboxGoneError):
                await provider.attach(machine)
            return
        await provider.renew(machine, 300)
        assert [entry.status for entry in await provider.list()] == ["paused"]
        await provider.attach(machine)
        for _ in range(2):
            await provider.pause(machine)
        assert service.live[0].state == "paused"
        await provider.attach(machine)
        assert await say(provider, machine, f"kill -0 {daemon} && echo alive") == "alive"

    async def test_a_deleted_sandbox_ends_its_processes_and_is_gone(self, service, provider, machine):
        process = await provider.spawn(machine, ["cat"])
        assert await echo(process, b"ready\n") == b"ready\n"
        service.delete()
        assert await process.read() == b""
        await process.close()
        with pytest.raises(SandboxGoneError):
            await provider.spawn(machine, ["true"])
        with pytest.raises(SandboxGoneError):
            await provider.attach(machine)


async def through_cat(provider, machine, *messages):
    """Send each message to a process through the link, and expect it back."""
    link = Link(provider, machine, Destination())
    await link.open()
    try:
        with link.channel(commands_requests.run, argv=["cat"]) as cat:
            for sent in messages:
                received = bytearray()
                await cat.send(STDIN + sent)
                while len(received) < len(sent):
                    received += (await cat.receive())[1:]
                assert received == sent
    finally:
        await link.close()


class FileCallsContract(SdkContract):
    """For the providers with `FileCalls`, whose stand-ins speak HTTP."""

    async def test_bulk_data_goes_in_file_calls_and_nothing_is_readable_in_the_log(
        self, service, provider, machine
    ):
        bulk = random.Random(0).randbytes(8_000_000)
        await through_cat(provider, machine, b"a private result", bulk)
        printed = b"".join(job.printed for job in service.live[0].jobs.values())
        assert service.file_bytes["up"] > 0.9 * len(bulk)
        assert service.file_bytes["down"] > 0.7 * len(bulk)
        assert len(printed) < 1.4 * (len(bulk) - service.file_bytes["down"]) + 50_000
        decoded = b"".join(base64.b64decode(line + b"==") for line in printed.splitlines())
        assert decoded and b"private result" not in printed + decoded

    async def test_the_link_works_where_file_calls_are_refused(self, service, provider, machine):
        service.refuses_files = True
        await through_cat(provider, machine, random.Random(0).randbytes(2_000_000))
        assert not service.file_bytes

    async def test_an_endless_file_is_not_read_to_its_end(self, service, provider, machine):
        (path := service.live[0].machine.home / "large").write_bytes(bytes(20_000_000))
        try:
            assert len(await provider.read_file(machine, str(path), 1000)) < 5_000_000
        except ProviderError as refusal:
            assert "1000" in str(refusal)

    async def test_a_create_waits_as_long_as_a_rate_limit_says(self, service, provider, machine):
        service.seconds_between_creates = 1
        await asyncio.gather(*(provider.create(new_request()) for _ in range(2)))
        assert len(service.live) == 3
        assert service.calls["too soon"] <= 3
