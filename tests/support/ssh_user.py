"""The user's side of an SSH test: somebody who answers prompts, and short ways to use a provider."""

import asyncio
import contextlib
import dataclasses
import os
from pathlib import Path

import pytest

from fabric_kernel.config.home import home_folder
from fabric_kernel.link import Destination, Link
from fabric_kernel.providers import run_to_end
from fabric_kernel.reporter import Reporter
from fabric_kernel.testing.machines import new_request, open_provider


class User(Reporter):
    """Is there for as long as there are answers left."""

    def __init__(self, *answers):
        self.answers, self.prompts, self.notices = list(answers), [], []
        self.noticed = asyncio.Event()

    @property
    def can_ask(self):
        return bool(self.answers)

    async def ask(self, prompt, *, secret=False):
        assert secret != ("yes/no" in prompt)
        self.prompts.append(prompt)
        return self.answers.pop(0)

    def notice(self, text):
        self.notices.append(text)
        self.noticed.set()


@contextlib.asynccontextmanager
async def opened(target, user=None, **options):
    """Yields the provider. SSH needs no secrets, and so no workspace."""
    provider = open_provider(dataclasses.replace(target, **options), home_folder(), user)
    try:
        provider.check_options()
        yield provider
    finally:
        await provider.close()


async def say(provider, machine, *argv):
    return (await run_to_end(await provider.spawn(machine, argv))).stdout.decode()


async def log_in(target, user=None, **options):
    """Fails unless a command runs there."""
    async with opened(target, user, **options) as provider:
        assert await say(provider, await provider.create(new_request()), "echo", "in") == "in\n"


async def failure(kind, target, user=None, **options):
    """The message with which logging in fails. It must be one short line: a cause, then a fix."""
    with pytest.raises(kind) as failed:
        await log_in(target, user, **options)
    message = str(failed.value)
    assert "\n" not in message and ". " in message and len(message) < 450
    return message


def configured(host, folder, *lines, **options):
    """The host's target, with these lines ahead of its SSH config."""
    config = folder / f"config-{os.urandom(4).hex()}"
    config.write_text("\n".join([*lines, "Host *", Path(host.target.ssh_config).read_text()]))
    return dataclasses.replace(host.target, ssh_config=str(config), **options)


@contextlib.asynccontextmanager
async def linked(target, user=None, timeout=15):
    async with opened(target, user) as provider:
        link = Link(provider, await provider.create(new_request()), Destination(), timeout)
        try:
            await link.open()
            yield link
            if not link.failure:
                await link.stop_agent()
        finally:
            await link.close()


async def echoed(channel, data):
    """What comes back from a channel that runs `cat`."""
    await channel.send(b"0" + data)
    received = b""
    while len(received) < len(data):
        received += (await channel.receive())[1:]
    return received
