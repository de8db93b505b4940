"""A real agent behind a real link, with nothing of the layers above."""

import contextlib
import sys

from fabric_kernel.config.target import Target
from fabric_kernel.link import Destination, Link
from fabric_kernel.testing.machines import new_request, open_provider


@contextlib.asynccontextmanager
async def linked_agent(folder, *, shared=None, python=sys.executable):
    """Yields a `Link`. The agent acts as on a remote machine whose cache is `folder`.

    With `shared`, a workspace, it acts as a local one, and its private folder is `folder / "private"`.
    """
    provider = open_provider(Target("subprocess"), folder)
    machine = await provider.create(new_request())
    machine.home = str(folder)
    folders = {name: str(folder / name) for name in ("private", "base", "layer")} | {"workspace": str(shared)}
    link = Link(provider, machine, Destination(python=str(python), folders=folders if shared else None))
    try:
        await link.open()
        yield link
        await link.stop_agent()
    finally:
        await link.close()
        await provider.destroy(machine)
