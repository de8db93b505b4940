"""The base of the providers whose machine is a keeper process on this computer."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from fabric_kernel.common.layout import socket_folder
from fabric_kernel.common.processes import descendants, kill_descendants, send_signal
from fabric_kernel.errors import ProviderError, SandboxGoneError, UnavailableError, UsageError
from fabric_kernel.providers.contract import Listing, Machine, Process, Provider, Request
from fabric_kernel.providers.processes import READ_SIZE, StreamProcess

_KEEPER = Path(__file__).resolve().with_name("keeper.py")
_FILES = (".sock", ".pid")

_HARMLESS = frozenset(
    "PATH LANG LANGUAGE TZ TERM SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE "  # noqa: SIM905
    "LD_LIBRARY_PATH PYTHONHASHSEED PYTHONUTF8 MPLBACKEND OMP_NUM_THREADS MKL_NUM_THREADS "
    "HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy "
    "PIP_CERT PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX PIP_DISABLE_PIP_VERSION_CHECK "
    "UV_INDEX_URL UV_DEFAULT_INDEX UV_FIND_LINKS UV_NO_INDEX UV_OFFLINE".split()
)


def harmless_environment() -> dict[str, str]:
    """The host's variables that say how this computer works, without any URL that holds a login."""
    return {
        name: value
        for name, value in os.environ.items()
        if (name in _HARMLESS or name.startswith(("LC_", "OPENBLAS_")))
        and not ("://" in value and "@" in value)
    }


class KeptProvider(Provider):
    """The keeper is detached, so a sandbox outlives its creator until it is destroyed."""

    local = True

    @abstractmethod
    def launcher(self, request: Request) -> tuple[list[str], dict[str, str]]:
        """The command that the keeper's own is appended to, and the environment to start it in."""

    async def create(self, request: Request) -> Machine:
        with self._launch(request) as output:
            await self._expect(output, "ready")
        return Machine(request.id)

    def _launch(self, request: Request) -> IO[bytes]:
        """Start the keeper, and return its output."""
        if problem := self.why_unusable():
            raise UnavailableError(problem)
        prefix, env = self.launcher(request)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._file(request.id, ".sock")))
            listener.listen()
            keeper = [sys.executable, "-I", "-S", str(_KEEPER), str(listener.fileno()), request.id]
            # The shell notes its own id and becomes the keeper; its parent leaves at once, because
            # VS Code signals every descendant of a kernel.
            script = '/bin/sh -c \'echo $$ >"$0"; exec "$@"\' "$0" "$@" &'
            starter = subprocess.Popen(
                ["/bin/sh", "-c", script, self._file(request.id, ".pid"), *prefix, *keeper],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[listener.fileno()],
                env=env,
                cwd="/",
                start_new_session=True,
            )
        starter.wait()
        assert starter.stdout
        return starter.stdout

    async def _expect(self, output: IO[bytes], line: str) -> None:
        if (said := (await asyncio.to_thread(output.readline)).decode(errors="replace").strip()) != line:
            raise ProviderError(f"{self.name} could not start: {said}")

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        if any("\0" in word for word in argv):
            raise UsageError("A command can't hold a NUL character. Remove it.")
        request = b"\0".join(map(os.fsencode, argv))
        keeper = self._reach(machine.id)
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        sent = socket.send_fds(keeper, [request], [end.fileno() for end in theirs])
        if sent < len(request):
            keeper.sendall(request[sent:])
        keeper.shutdown(socket.SHUT_WR)
        for end in (*ours, *theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, READ_SIZE)
        streams = [await asyncio.open_connection(sock=end, limit=READ_SIZE) for end in (*ours, keeper)]
        return _KeptProcess(streams, theirs)

    async def attach(self, machine: Machine) -> None:
        self._reach(machine.id).close()

    async def list(self) -> Sequence[Listing]:
        found = []
        for path in sorted(keepers_folder().glob(f"{self._prefix}*.sock")):
            machine = Machine(path.stem.removeprefix(self._prefix))
            with contextlib.suppress(SandboxGoneError):
                await self.attach(machine)
                found.append(Listing(machine, "running"))
        return found

    async def destroy(self, machine: Machine) -> None:
        await _end(self._file(machine.id, ".pid"), machine.id)

    def _keeper(self, sandbox_id: str) -> int | None:
        return _running_keeper(self._file(sandbox_id, ".pid"), sandbox_id)

    def _reach(self, sandbox_id: str) -> socket.socket:
        keeper = socket.socket(socket.AF_UNIX)
        try:
            keeper.connect(str(self._file(sandbox_id, ".sock")))
        except (FileNotFoundError, ConnectionRefusedError):
            keeper.close()
            raise SandboxGoneError("Its processes have ended.") from None
        return keeper

    @property
    def _prefix(self) -> str:
        return f"{self.host.owner}-{self.name}-"

    def _file(self, sandbox_id: str, suffix: str) -> Path:
        return keepers_folder() / f"{self._prefix}{sandbox_id}{suffix}"


def keepers_folder() -> Path:
    # Not under FABRIC_HOME: a socket's path allows about a hundred bytes.
    folder = Path(f"/tmp/fabric-keepers-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UnavailableError(f"{folder} belongs to another user. Have it removed.")
    return folder


async def end_without_record(sandbox_id: str) -> None:
    """Ends the keeper with that id, if there is one, whatever its provider and FABRIC_HOME."""
    for pid_file in keepers_folder().glob(f"*-{sandbox_id}.pid"):
        await _end(pid_file, sandbox_id)


async def _end(pid_file: Path, sandbox_id: str) -> None:
    if keeper := _running_keeper(pid_file, sandbox_id):
        doomed = descendants(keeper)
        send_signal(keeper, signal.SIGSTOP)
        kill_descendants(keeper)
        send_signal(keeper, signal.SIGKILL)
        await until_ended([keeper, *doomed])
    for suffix in _FILES:
        pid_file.with_suffix(suffix).unlink(missing_ok=True)
    shutil.rmtree(socket_folder(sandbox_id), ignore_errors=True)  # A killed agent leaves it.


def _running_keeper(pid_file: Path, sandbox_id: str) -> int | None:
    import psutil

    try:
        pid = int(pid_file.read_text())
        # After a reboot that number may be another program's.
        return pid if sandbox_id in psutil.Process(pid).cmdline() else None
    except (OSError, ValueError, psutil.Error):
        return None


async def until_ended(pids: Sequence[int]) -> None:
    import psutil

    def alive(pid: int) -> bool:
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    # They are not our children, so there is no event to wait on.
    for _ in range(1000):
        if not any(map(alive, pids)):
            return
        await asyncio.sleep(0.005)


class _KeptProcess(StreamProcess):
    def __init__(
        self,
        streams: Sequence[tuple[asyncio.StreamReader, asyncio.StreamWriter]],
        sent: Sequence[socket.socket],
    ) -> None:
        super().__init__(streams[0][1], streams[1][0], streams[2][0])
        self._streams = streams
        self._code = asyncio.ensure_future(_exit_code(streams[3][0], sent))

    async def wait(self) -> int:
        return await asyncio.shield(self._code)

    async def close(self) -> None:
        for _, writer in self._streams:
            writer.transport.abort()
        await self.wait()


async def _exit_code(keeper: asyncio.StreamReader, sent: Sequence[socket.socket]) -> int:
    with contextlib.suppress(ConnectionError, ValueError):
        try:
            receipt = await keeper.read(1)
        finally:
            for end in sent:  # Only now: macOS can lose a descriptor that is closed on its way.
                end.close()
        return int(receipt + await keeper.read(8))
    return 137
