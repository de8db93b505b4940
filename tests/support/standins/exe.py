"""exe.dev on loopback. Flags and replies follow its CLI reference and the types of its `exedev` SDK."""

import argparse
import asyncio
import json
import re
import shlex
from dataclasses import dataclass, field

from fabric_kernel.config.target import Target
from tests.support.sshd import Way, make_key
from tests.support.standins.machines import FakeMachine
from tests.support.standins.ssh_server import Login, SshServer, run_on

UNKNOWN_IMAGE = "no-such-thing:1"
QUOTA = (
    "You have reached the maximum number of VMs allowed on your plan. "
    "Delete an existing VM to create a new one."
)


class Refused(Exception):
    pass


@dataclass
class Vm:
    name: str
    machine: FakeMachine
    tags: list
    flags: dict = field(default_factory=dict)
    status: str = "running"
    booting: int = 0
    """How many more commands fail before it answers."""

    def record(self):
        return {
            "vm_name": self.name,
            "ssh_dest": f"vm+{self.name}@vm.exe.xyz",
            "ssh_host": "vm.exe.xyz",
            "ssh_user": f"vm+{self.name}",
            "https_url": f"https://{self.name}.exe.xyz",
        } | ({"tags": self.tags} if self.tags else {})


class _AnyKey(Login):
    """exe.dev lets in every key, and offers to register one that it doesn't know."""

    def validate_public_key(self, username, key):
        self.connection.set_extra_info(key=key.export_public_key().decode().strip())
        return True


class ExeDev(SshServer):
    """`with ExeDev() as service:` gives `target` and `words`, whose SSH config sends every host here.

    With HOME set to `service.folder`, a bare `exe` target finds the same config.
    """

    login = _AnyKey

    def __init__(self):
        self.vms = {}
        self.made = 0
        self.quota = 50
        self.boot_failures = 0
        self.faults = []
        """Errors for the next commands; None drops the connection."""
        self.lost_create_replies = 0
        self.on_create = lambda: None
        self.create_seconds = 0

    def __enter__(self):
        super().__enter__()
        ssh = self.folder / ".ssh"
        ssh.mkdir()
        self._registered = make_key(ssh / "id")
        (ssh / "known_hosts").write_text(f"exe.dev {self.host_key}\n")
        (ssh / "config").write_text(
            "Host exe.dev\n HostKeyAlias exe.dev\n"
            f"Host *\n HostName 127.0.0.1\n Port {self.port}\n IdentityAgent none\n"
            f' IdentityFile "{ssh}/id"\n UserKnownHostsFile "{ssh}/known_hosts"\n'
        )
        self.target = Target("exe", ssh_config=str(ssh / "config"))
        self.words = Way(self.target).words
        return self

    def __exit__(self, *details):
        for name in list(self.vms):
            self.delete(name)
        super().__exit__(*details)

    def add(self, name, tags=(), **details):
        self.made += 1
        self.vms[name] = Vm(name, FakeMachine(self.folder / f"vm{self.made}"), list(tags), **details)
        return self.vms[name]

    def delete(self, name):
        self.vms.pop(name).machine.destroy()

    async def serve(self, channel):
        if channel.get_extra_info("key") != self._registered:
            channel.stdout.write(b"Please complete registration by running: ssh exe.dev\r\n")
            return 1
        user = channel.get_extra_info("username")
        if user.startswith("vm+"):
            return await self._in_vm(self.vms.get(user.removeprefix("vm+")), channel)
        try:
            command, *words = shlex.split(channel.command)
            if self.faults:
                if fault := self.faults.pop(0):
                    raise Refused(fault)
                self.cut()
                await channel.wait_closed()
            words.remove("--json")
            documents, code = await getattr(self, f"_{command}")(*words), 0
        except Refused as refusal:
            documents, code = [{"error": str(refusal)}], 1
        channel.stdout.write("".join(json.dumps(document) + "\r\n" for document in documents).encode())
        return code

    async def _in_vm(self, vm, channel):
        if vm and vm.status == "running" and not vm.booting:
            return await run_on(vm.machine, channel)
        if vm:
            vm.booting = max(0, vm.booting - 1)
        channel.stderr.write(b"failed to connect to VM\r\n")
        return 1

    async def _ls(self):
        return [{"vms": [vm.record() | {"status": vm.status, "region": "lon"} for vm in self.vms.values()]}]

    async def _new(self, *words):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        for flag in ("--name", "--image", "--memory"):
            parser.add_argument(flag)
        parser.add_argument("--cpu", type=int)
        parser.add_argument("--egress", choices=["all", "integrations"])
        parser.add_argument("--tag", action="append", default=[])
        parser.add_argument("--no-email", action="store_true")
        flags, unknown = parser.parse_known_args(words)
        if unknown:
            raise Refused(f"flag provided but not defined: {unknown[0]}")
        if re.search(r"-\d+$", flags.name):
            raise Refused(f'invalid VM name "{flags.name}"')
        if flags.name in self.vms:
            raise Refused(f'VM name "{flags.name}" is not available')
        if len(self.vms) >= self.quota:
            raise Refused(QUOTA)
        if flags.image == UNKNOWN_IMAGE:
            raise Refused(f'image "{flags.image}" not found')
        self.on_create()
        await asyncio.sleep(self.create_seconds)
        vm = self.add(flags.name, flags.tag, flags=vars(flags), booting=self.boot_failures)
        if self.lost_create_replies:
            self.lost_create_replies -= 1
            self.cut()
            await asyncio.sleep(60)
        return [vm.record() | {"ssh_port": 22}]

    async def _rm(self, name):
        if name not in self.vms:
            summary = {"deleted": [], "failed": [name], "not_found": [name]}
            return [{"error": f'VM "{name}" not found'}, summary]
        self.delete(name)
        return [{"deleted": [name], "failed": []}]

    async def _pause(self, name):
        self._move(name, "running", "paused").pause()
        return [{"vm_name": name, "status": "paused"}]

    async def _resume(self, name):
        self._move(name, "paused", "running").resume()
        return [{"vm_name": name, "status": "running", "cold_booted": "false"}]

    async def _restart(self, name):
        self._move(name, "stopped", "running")
        return [{"vm_name": name, "status": "restarted"}]

    def _move(self, name, old, new):
        if name not in self.vms or self.vms[name].status != old:
            raise Refused(f'VM "{name}" is not {old}')
        self.vms[name].status = new
        return self.vms[name].machine
