"""What the tests of providers that drive a program share."""

import asyncio
import dataclasses
import os
import shutil
import signal
import subprocess
import sys

import pytest

from fabric_kernel.common.requests import commands as commands_requests
from fabric_kernel.link import Destination, Link
from fabric_kernel.providers import Machine, Provider, run_to_end
from fabric_kernel.reporter import Reporter
from fabric_kernel.testing import ProviderContract
from fabric_kernel.testing.machines import new_request, open_provider
from tests.support.engines import put_on_path, wait_until
from tests.support.network import live


def is_live(name, request):
    """Whether to use the real thing. Only the contract's own tests run then: the others steer or spoil it."""
    if live(name) and not hasattr(ProviderContract, request.function.__name__):
        pytest.skip("needs the tests' own engine")
    return live(name)


class Recorder(Reporter):
    def __init__(self):
        self.lines = []

    def progress(self, text, done=None, total=None):
        self.lines.append(text)

    def notice(self, text):
        self.lines.append(text)

    def __contains__(self, text):
        return any(text in line for line in self.lines)


@dataclasses.dataclass
class LiveSandbox:
    provider: Provider
    machine: Machine

    async def sh(self, script):
        """Stdout, then stderr."""
        finished = await run_to_end(await self.provider.spawn(self.machine, ["sh", "-c", script]))
        return (finished.stdout + finished.stderr).decode().strip()

    async def through_link(self, script):
        """Stdout of a script that the real agent runs."""
        link = Link(self.provider, self.machine, Destination())
        try:
            await link.open()
            with link.channel(commands_requests.run, argv=["sh", "-c", script], cwd=None, env={}) as channel:
                channel.finish()
                output = b"".join([bytes(message[1:]) async for message in channel])
            await link.stop_agent()
        finally:
            await link.close()
        return output.decode().strip()


class Starter:
    """Fixtures for a test class that has a `target`."""

    @pytest.fixture
    def shown(self):
        return Recorder()

    @pytest.fixture
    async def start(self, target, shown, tmp_path):
        """Makes a sandbox with these options, and cleans up after a failure as Fabric does."""
        boxes = []

        async def start(request=None, **options):
            request = dataclasses.replace(new_request(), **request or {})
            provider = open_provider(dataclasses.replace(target, **options), tmp_path, shown)
            provider.check_options()
            try:
                boxes.append(LiveSandbox(provider, await provider.create(request)))
            except BaseException:
                await provider.destroy(Machine(request.id))
                raise
            return boxes[-1]

        yield start
        await asyncio.gather(*(sandbox.provider.destroy(sandbox.machine) for sandbox in boxes))


_HOST = """
import asyncio, pathlib, sys
from fabric_kernel.config.home import owner_id
from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.target import Target
from fabric_kernel.providers import Host, Request
from fabric_kernel.providers.registry import load_provider
from fabric_kernel.reporter import Reporter
target = Target(sys.argv[1], image=sys.argv[2] or None)
provider = load_provider(target.provider)(target, Host(owner_id(), Secrets(pathlib.Path()), Reporter()))
asyncio.run(provider.create(Request(sys.argv[3])))
"""


async def destroy_after_a_killed_host(provider, verb, folder):
    """Kills a host whose call of `verb` is slow to take effect, then destroys by id. Returns what is left."""
    # The call's output goes nowhere, so the death of its reader can't stop it.
    script = f"""\
case " $* " in *" {verb} "*)
  cat > {folder}/input; touch {folder}/begun; sleep 1
  {shutil.which(provider.program)} "$@" < {folder}/input > /dev/null 2>&1; echo $? > {folder}/ended; exit;;
esac
exec {shutil.which(provider.program)} "$@"
"""
    env = os.environ | put_on_path(folder, provider.program, script)
    request, target = new_request(), provider.target
    argv = [sys.executable, "-c", _HOST, target.provider, target.image or "", request.id]
    with subprocess.Popen(argv, env=env) as host:
        wait_until((folder / "begun").exists, "the call")
        host.send_signal(signal.SIGKILL)
    await provider.destroy(Machine(request.id))
    assert (
        wait_until(lambda: (folder / "ended").exists() and (folder / "ended").read_text(), "its end") == "0\n"
    )
    return await provider.list()
