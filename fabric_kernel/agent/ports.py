"""The `ports` service: one TCP connection to the sandbox's loopback on each channel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabric_kernel.common.loopback import network_name, open_loopback, splice
from fabric_kernel.common.requests import ports as ports_requests
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent


class Service:
    def __init__(self, agent: Agent) -> None:
        pass

    @ports_requests.network.handler
    async def network(self, channel: Channel) -> str:
        return network_name()

    @ports_requests.connect.handler
    async def connect(self, channel: Channel, port: int) -> None:
        await splice(channel, *await open_loopback(port))
