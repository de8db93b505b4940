"""The agent's files service in this process, behind the link's real sessions."""

import asyncio
import types

from fabric_kernel.agent.files.service import Service
from fabric_kernel.agent.server import Client
from fabric_kernel.common.wire.session import Session
from fabric_kernel.link import Link
from fabric_kernel.link.failures import translate


class InnerLink(Link):
    def __init__(self, folder):
        self.failure, self.workspace, self._session = None, folder, Session(translate=translate)
        agent = types.SimpleNamespace(
            layout=types.SimpleNamespace(workspace=folder, local=False, data=""), folder=folder
        )
        self.service = Service(agent)
        self.client = Client(types.SimpleNamespace(service=lambda _: self.service))
        self._join(self._session, self.client.session)
        self._join(self.client.session, self._session)

    @staticmethod
    def _join(source, sink):
        def flush():
            while data := source.take(1 << 20):
                sink.feed(data)

        source.wake = lambda: asyncio.get_running_loop().call_soon(flush)
