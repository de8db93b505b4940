"""One installation: distributions gather in a scratch folder, and reach a layer together or not at all."""

from __future__ import annotations

import os
import tempfile
import zipfile

from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.packages import archive, blocks, placement
from fabric_kernel.common.packages.distribution import Distribution
from fabric_kernel.common.packages.installer import Installer, InstallError, fetched_into
from fabric_kernel.common.packages.inventory import entry_with_requirements
from fabric_kernel.common.requests.packages import Change, Package, StepAnswer
from fabric_kernel.common.wire.channel import Channel


class Staging:
    """The host sends `{"step": METHOD, ...}` and gets a `StepAnswer` with that method's result."""

    def __init__(self, channel: Channel, installer: Installer, scratch: str, destination: str) -> None:
        """`destination` is a layer's site-packages, or the folder of bases."""
        self._channel, self._installer = channel, installer
        self._scratch, self._destination = scratch, destination
        self._staged: dict[str, Distribution] = {}

    async def serve(self) -> None:
        while request := await self._channel.receive_json():
            try:
                answer = StepAnswer(value=await getattr(self, request.pop("step"))(**request))
            except (InstallError, zipfile.BadZipFile) as error:
                answer = StepAnswer(failure=str(error))
            await self._channel.send_json(answer)

    async def fetch(self, requirements: list[str], **how: bool) -> list[Package]:
        found = await self._installer.fetch(requirements, self._new_folder(), **how)
        return await in_thread(self._keep, found)

    async def versions(self, name: str, near: str) -> list[str]:
        return await self._installer.versions(name, near)

    async def receive_blocks(self) -> list[Package]:
        """Blocks of files follow, and an empty message ends them."""
        prefix = self._new_folder()
        while block := await self._channel.receive():
            await in_thread(blocks.write, block, prefix)
        return await in_thread(self._keep, fetched_into(prefix))

    async def receive_archive(self) -> list[Package]:
        """A zip file follows, and an empty message ends it."""
        prefix = self._new_folder()
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            while data := await self._channel.receive():
                file.write(data)
            await in_thread(archive.unpack, file, prefix)
        return await in_thread(self._keep, fetched_into(prefix))

    async def commit(self, names: list[str], requested: list[str]) -> Change:
        chosen = [self._staged[name] for name in names]
        change = Change(
            modules={found.name: found.modules() for found in chosen},
            native=[found.name for found in chosen if not found.pure],
        )
        # Outlasts an interrupt: the scratch folder must not go while files are half moved.
        await in_thread(placement.place_in_layer, chosen, self._destination, requested)
        return change

    async def commit_base(self, name: str) -> None:
        draft = os.path.join(self._scratch, "base")
        await in_thread(placement.place_in_base, self._staged.values(), draft)
        placement.publish_base(draft, os.path.join(self._destination, name))

    def _new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self._scratch)

    def _keep(self, found: list[Distribution]) -> list[Package]:
        self._staged |= {distribution.name: distribution for distribution in found}
        return list(map(entry_with_requirements, found))
