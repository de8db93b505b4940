"""A real sshd on loopback. It logs in another user, who sees none of our files or packages."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from fabric_kernel.config.target import Target
from tests.support.far_account import FOLDERS, far_account, far_python, hiding_this_computer
from tests.support.needs import missing, need_program
from tests.support.standins.machines import FakeMachine

# What a host with nothing but a shell and Python has on its PATH.
BASIC_TOOLS = "sh cat env ls mkdir mv rm sleep true uname"


def make_key(path, passphrase="", kind="ed25519"):
    """Write a key pair, and return the public key as `TYPE BASE64`."""
    command = [
        need_program("ssh-keygen"),
        "-q",
        "-t",
        kind,
        "-a",
        "1",
        "-N",
        passphrase,
        "-C",
        "",
        "-f",
        path,
    ]
    subprocess.run(command, check=True)
    return Path(f"{path}.pub").read_text().strip()


def free_port():
    """It is left in TIME_WAIT, so for a minute only a server that asks for it by number gets it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


@dataclass(frozen=True)
class Way:
    """One way to reach the host."""

    target: Target

    @property
    def words(self):
        """The target as the text of a magic."""
        return f"{self.target.label} --ssh-config {shlex.quote(self.target.ssh_config)}"


class Sshd:
    """`with Sshd() as host:` gives `target`, `words`, `port`, `home`, `processes()` and `through(proxy)`.

    By default `python3` there has ipykernel and the common data libraries. `python` names another
    interpreter to put first on the PATH, and False leaves the host with none. `path` replaces the whole PATH.
    `shell` is the login shell, `banner` what it prints first, and `settings` more lines for sshd_config.
    `first` is a shell command that root runs before sshd starts, among mounts and a host name of its own.
    """

    def __init__(self, *, python=None, path=None, shell="/bin/sh", banner="", settings=(), first=""):
        self._python, self._path, self._shell = python, path, shell
        self._banner, self._settings, self._first = banner, settings, first
        self._account = far_account()
        self.user = self._account.pw_name

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix="sshd-", dir=FOLDERS)).resolve()
            self.folder.chmod(0o755)
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self._machine = FakeMachine(self.folder / "home")
            stack.callback(self._machine.destroy)
            self.home = self._machine.home
            os.chown(self.home, self._account.pw_uid, self._account.pw_gid)
            self.identity = self.folder / "id"
            self.authorized_keys = self.folder / "authorized_keys"
            self.authorized_keys.write_text(make_key(self.identity) + "\n")
            self.host_key = make_key(self.folder / "host_key")
            self.known_hosts = self.folder / "known_hosts"
            self.known_hosts.touch()
            self.log = self.folder / "log"
            self._write_login_script()
            self._start()
            stack.callback(self._stop)
            direct = self._way(self.port)
            self.target, self.words = direct.target, direct.words
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def processes(self):
        """Every live process that was started through it, daemons included."""
        return self._machine.processes()

    def new_folder(self):
        """An empty folder that the server and the test can both use."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        os.chown(folder, self._account.pw_uid, self._account.pw_gid)
        return folder

    def through(self, proxy):
        """The `target` and `words` that reach this host through a `Proxy(host.port)`."""
        return self._way(proxy.port)

    def _way(self, port):
        with self.known_hosts.open("a") as file:
            file.write(f"[127.0.0.1]:{port} {self.host_key}\n")
        config = self.folder / "ssh_config"
        if not config.exists():
            config.write_text(
                f'IdentityFile "{self.identity}"\nIdentitiesOnly yes\nIdentityAgent none\n'
                f'UserKnownHostsFile "{self.known_hosts}"\nStrictHostKeyChecking yes\n'
            )
        return Way(Target("ssh", address=f"{self.user}@127.0.0.1:{port}", ssh_config=str(config)))

    def _remote_path(self):
        if self._path or self._python is None:
            return self._path or f"{far_python().parent}:/usr/local/bin:/usr/bin:/bin"
        tools = self.folder / "bin"
        tools.mkdir()
        if self._python:
            # A link would lose the interpreter's virtual environment.
            (tools / "python3").write_text(f'#!/bin/sh\nexec {shlex.quote(str(self._python))} "$@"\n')
            (tools / "python3").chmod(0o755)
            return f"{tools}:/usr/bin:/bin"
        for name in BASIC_TOOLS.split():
            (tools / name).symlink_to(shutil.which(name))
        return str(tools)

    def _write_login_script(self):
        env = self._machine.env | {"PATH": self._remote_path(), "SHELL": self._shell}
        (self.folder / "login").write_text(
            f"export {shlex.join(f'{name}={value}' for name, value in env.items())}\n"
            f'cd "$HOME"\nprintf %s {shlex.quote(self._banner)}\n'
            'exec "$SHELL" -c "$SSH_ORIGINAL_COMMAND"\n'
        )

    def _write_config(self):
        lines = [
            *self._settings,  # The first value of a keyword wins.
            f"ListenAddress 127.0.0.1:{self.port}",
            f'HostKey "{self.folder}/host_key"',
            f'AuthorizedKeysFile "{self.authorized_keys}"',
            f"AllowUsers {self.user}",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "PermitUserRC no",
            "PermitOpen 127.0.0.1:*",
            "StrictModes no",
            "PidFile none",
            "MaxStartups 100",
            # Keeps the account's own shell from reading the real home's start-up files.
            f'SetEnv "HOME={self.folder}"',
            f"ForceCommand exec /bin/sh {shlex.quote(str(self.folder / 'login'))}",
        ]
        path = self.folder / "sshd_config"
        path.write_text("\n".join(lines) + "\n")
        return path

    def _start(self):
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        apart = hiding_this_computer(self.folder)
        if self._first:
            if not apart:
                missing("Root")
            script = f'{self._first} && exec "$@"'
            apart += ["env", f"HOME={self.home}", "unshare", "--uts", "sh", "-c", script, "-"]
        for _ in range(5):  # Another process may take the port first.
            self.port = free_port()
            self.log.write_text("")
            command = [*apart, need_program("sshd"), "-D", "-f", self._write_config(), "-E", self.log]
            self._server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
            while self._server.poll() is None:
                if "Server listening" in self.log.read_text():
                    return
                time.sleep(0.01)
        raise RuntimeError(f"sshd did not start: {self.log.read_text()}")

    def _stop(self):
        sessions = psutil.Process(self._server.pid).children(recursive=True)
        self._server.kill()
        self._server.wait()
        for session in sessions:
            with contextlib.suppress(psutil.Error):
                session.kill()
