"""Random work and random faults on both sides, against a model of what must survive them.

Every write has a text of its own. A version that nobody has overwritten or deleted must be in one of the
two folders. A person's version that a cell has overwritten must be there or in a safety snapshot.
"""

import asyncio
import contextlib
import os
import posix
import random
import shutil

import pytest

from fabric_kernel.errors import SandboxGoneError, TransferError
from fabric_kernel.snapshots import Store
from fabric_kernel.workspace import conflicts
from tests.workspace.conftest import Folder
from tests.workspace.inner_link import InnerLink

NAMES = ("a", "b", "c.txt", "d/a", "d/b", "d/e/a", "f/a", "out.key")
SEEDS = range(int(os.environ["FABRIC_TEST_SEEDS"])) if "FABRIC_TEST_SEEDS" in os.environ else (0, 1, 2, 9)


class World:
    def __init__(self, bench, folder, seed):
        self.bench, self.chance = bench, random.Random(seed)
        self.home, self.machine, self.drive = bench.host, Folder(folder / "machine"), folder / "drive"
        self.live, self.recoverable, self.log = set(), set(), []
        self.open_file, self.last_name = None, NAMES[0]
        bench.machine, bench.shared = folder, False

    async def start(self):
        self.bench.link = InnerLink(str(self.machine.path))
        self.bench.new_kernel()
        await self.bench.open().start()

    def texts(self, folder):
        return {text for text in folder.read().values() if text}

    def saved(self):
        store, root = Store(), self.home.path
        entries = [entry for each in store.list(root) for entry in store.find(root, each.id).files]
        return {b"".join(store.read(entry.chunks)).decode() for entry in entries}

    def check(self):
        present = self.texts(self.machine) | self.texts(self.home) | self.texts(self.machine)
        assert self.live <= present, self.log[-12:]
        assert self.recoverable <= present or self.recoverable <= present | self.saved(), self.log

    def supersede(self, side, path):
        """Someone on that side removes or overwrites the file, and means to."""
        if path.is_file():
            text = path.read_text()
            if side is self.home:
                self.recoverable.discard(text)
            elif text in self.live and text.startswith("person"):
                self.recoverable.add(text)
            self.live.discard(text)

    def edit(self, side):
        name, other = self.chance.sample(NAMES if side is self.machine else NAMES[:-1], 2)
        if self.chance.random() < 0.5 and self.last_name != other:  # The two sides must often meet.
            name = os.path.basename(self.open_file.name) if self.open_file else self.last_name
        self.last_name = name if name in NAMES[:-1] else self.last_name
        path, action = (
            side / name,
            self.chance.choice(["write", "write", "write", "delete", "rename", "folder"]),
        )
        self.log.append((side.path.name, action, name, other))
        if side is self.machine and self.open_file and action != "write":
            return
        if action == "write" and not (self.open_file and self.open_file.name == str(path)):
            self.supersede(side, path)
            side.write({name: (text := self.new_text(side))})
            self.live.add(text)
        elif action == "delete":
            self.supersede(side, path)
            path.unlink(missing_ok=True)
        elif action == "rename" and path.exists() and not (side / other).exists():
            (side / other).parent.mkdir(parents=True, exist_ok=True)
            path.rename(side / other)
        elif action == "folder" and (side / "d").is_dir():
            (side / "d").rename(side / f"moved-{len(self.log)}")

    def new_text(self, side):
        # Long enough to be renamed in place of being sent.
        return f"{'person' if side is self.home else 'cell'} {len(self.log)}".ljust(600, ".")

    async def sync(self):
        try:
            return await self.bench.copy.sync()
        except TransferError as error:  # Random renames and deletions can look like an emptied folder.
            assert "--missing" in str(error)
            return await self.bench.copy.sync("fetch")

    @contextlib.asynccontextmanager
    async def in_cell(self):
        self.bench.box = self.machine
        async with self.bench.cell():
            yield

    async def person(self):
        self.edit(self.home)

    async def cell(self):
        async with self.in_cell():
            for _ in range(self.chance.randint(1, 3)):
                self.edit(self.machine)
            if self.chance.random() < 0.4:
                self.edit(self.home)
        if self.chance.random() < 0.5:
            await self.pull_in_background()

    async def background_program(self):
        self.edit(self.machine)

    async def pull_in_background(self):
        with contextlib.suppress(TransferError):  # Sync is paused.
            await self.bench.copy.bring_home_now()

    async def open_or_close_a_file(self):
        async with self.in_cell():
            if self.open_file:
                self.close_file()
                return
            self.supersede(self.machine, path := self.machine / self.chance.choice(NAMES[:3]))
            had_whole = bool(self.home.read().get(path.name))
            self.open_file = open(path, "w")  # noqa: SIM115
            print(half := f"half {len(self.log)} ", end="", file=self.open_file, flush=True)
            await self.bench.copy.bring_home_now()
            assert not (had_whole and self.home.read().get(path.name) == half), self.log
            self.half = half

    def close_file(self):
        if self.open_file:
            with self.open_file as file:
                file.write(rest := self.new_text(self.machine))
            self.live.add(self.half + rest)
            self.open_file = None

    async def purge(self):
        self.close_file()
        await self.sync()
        before, self.live = self.home.read(), self.live & self.texts(self.home)
        self.recoverable &= self.texts(self.home) | self.saved()
        # A deletion soon after a program's write may be that program's, so the agent is a new one.
        await self.kill()
        async with self.in_cell() if self.chance.random() < 0.5 else contextlib.nullcontext():
            for name, text in self.machine.read().items():
                if text and self.chance.random() < 0.7:
                    posix.unlink(self.machine / name)
            if self.chance.random() < 0.5:
                await self.kill()
        await self.sync()
        assert self.home.read().items() >= before.items(), self.log

    async def unmount(self):
        await self.sync()
        before = self.texts(self.machine)
        self.home.path.rename(self.drive)
        self.home.path.mkdir()
        with contextlib.suppress(TransferError):
            await self.bench.copy.sync()
        assert self.texts(self.machine) == before, self.log
        shutil.rmtree(self.home.path)
        self.drive.rename(self.home.path)

    async def cut_a_sync(self):
        syncing = asyncio.ensure_future(self.sync())
        await asyncio.wait([syncing], timeout=self.chance.random() / 30)
        self.cut()
        with contextlib.suppress(SandboxGoneError):
            await syncing
        await self.kill()

    def cut(self):
        link = self.bench.link
        link.failure = SandboxGoneError("cut")
        link._session.fail(link.failure)
        link.client.dismiss()

    async def stop(self):
        self.cut()
        await self.bench.copy.close()
        await self.bench.until(lambda: not self.bench.link.client.busy)

    async def kill(self):
        await self.stop()
        await self.start()

    async def end_a_machine_with_its_disk(self):
        self.close_file()
        if not (await self.sync()).only_there:
            await self.stop()
            shutil.rmtree(self.machine.path)
            self.machine.path.mkdir()
            await self.start()


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_finished_version_is_ever_lost(bench, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(conflicts, "MAX_COPIES", 1000)
    world = World(bench, tmp_path, seed)
    await world.start()
    work = [world.person, world.cell] * 5 + [world.background_program, world.pull_in_background, world.sync]
    faults = [world.purge, world.unmount, world.cut_a_sync, world.kill, world.end_a_machine_with_its_disk]
    try:
        for step in world.chance.choices([*work, *faults, *[world.open_or_close_a_file] * 2], k=50):
            world.log.append(step.__name__)
            await step()
            async with bench.copy._foreground():  # A file that is being moved could be missed in both places.
                world.check()
        world.close_file()
        left = {each["name"] for each in (await world.sync()).only_there}
        await world.sync()
        world.check()
        files = [{n: text for n, text in side.read().items() if text} for side in (world.home, world.machine)]
        assert files[0] == {name: text for name, text in files[1].items() if name not in left}, world.log
    finally:
        world.close_file()
        await world.stop()
