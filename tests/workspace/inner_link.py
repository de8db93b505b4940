"""The agent's files service in this process, behind the link's real sessions."""

import asyncio
import os
import tempfile
import types

from fabric_kernel.agent.files.service import Service
from fabric_kernel.agent.server import Client
from fabric_kernel.common.layout import Layout
from fabric_kernel.common.wire.session import Session
from fabric_kernel.link import Link
from fabric_kernel.link.failures import translate


class InnerLink(Link):
    def __init__(self, folder):
        self.failure, self.workspace, self._session = None, folder, Session(translate=translate)
        self.layout = Layout(folder, tempfile.mkdtemp(dir=os.path.dirname(folder)), *[""] * 4, local=False)
        self.service = Service(types.SimpleNamespace(layout=self.layout, folder=folder))
        self.client = Client(types.SimpleNamespace(service=lambda _: self.service))
        self._join(self._session, self.client.session)
        self._join(self.client.session, self._session)

    @staticmethod
    def _join(source, sink):
        def flush():
            while data := source.take(1 << 20):
                sink.feed(data)

        source.wake = lambda: asyncio.get_running_loop().call_soon(flush)
