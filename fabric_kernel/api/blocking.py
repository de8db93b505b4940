"""`Sandbox`: the methods of `AsyncSandbox`, which documents them, for code that does not await."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from fabric_kernel.api.arguments import check_made_by_create
from fabric_kernel.api.asynchronous import AsyncSandbox
from fabric_kernel.api.handles import AsyncForward, AsyncHandle
from fabric_kernel.api.loop import Call, wait
from fabric_kernel.api.results import ExecResult, Execution, Result, SandboxInfo, Snapshot
from fabric_kernel.api.runs import OnResult, OnText
from fabric_kernel.api.sandboxes import PathLike
from fabric_kernel.migration.delivery import FileChoice, Moved
from fabric_kernel.workspace.listing import FileInfo


class Sandbox:
    """Get one from `create` or `resume`. It works from any thread, and inside a running event loop."""

    def __init__(self, core: AsyncSandbox) -> None:
        check_made_by_create(core, AsyncSandbox, "Sandbox")
        self._core = core
        self.id, self.provider, self.moved = core.id, core.provider, core.moved

    @classmethod
    def create(
        cls,
        target: str | None = None,
        *,
        workspace: PathLike | None = None,
        keep: bool = False,
        **options: Any,
    ) -> Sandbox:
        return cls(wait(AsyncSandbox.create(target, workspace=workspace, keep=keep, **options)))

    @classmethod
    def resume(cls, id: str, *, force: bool = False) -> Sandbox:
        return cls(wait(AsyncSandbox.resume(id, force=force)))

    @staticmethod
    def list() -> builtins.list[SandboxInfo]:
        return wait(AsyncSandbox.list())

    @property
    def status(self) -> str:
        return self._core.status

    def exec(
        self,
        command: str | Sequence[str],
        *,
        cwd: PathLike | None = None,
        env: Mapping[str, str | None] | None = None,
        stdin: bytes | str | None = None,
        timeout: float | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> ExecResult:
        call = Call()
        out, err = call.relay(on_stdout), call.relay(on_stderr)
        work = self._core.exec(
            command, cwd=cwd, env=env, stdin=stdin, timeout=timeout, on_stdout=out, on_stderr=err
        )
        return call.wait(work)

    def run_code(
        self,
        code: str,
        language: str = "python",
        *,
        timeout: float | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        on_result: OnResult | None = None,
    ) -> Execution:
        call = Call()
        out, err, shown = call.relay(on_stdout), call.relay(on_stderr), call.relay(on_result)
        return call.wait(
            self._core.run_code(
                code, language, timeout=timeout, on_stdout=out, on_stderr=err, on_result=shown
            )
        )

    def start(
        self,
        command: str | Sequence[str] | None = None,
        *,
        code: str | None = None,
        language: str = "python",
        cwd: PathLike | None = None,
        env: Mapping[str, str | None] | None = None,
        stdin: bytes | str | None = None,
        timeout: float | None = None,
    ) -> Handle:
        work = self._core.start(
            command, code=code, language=language, cwd=cwd, env=env, stdin=stdin, timeout=timeout
        )
        return Handle(wait(work))

    def forward(self, port: int, local_port: int | None = None) -> Forward:
        return Forward(wait(self._core.forward(port, local_port)))

    def write_file(self, path: PathLike, data: bytes | str) -> None:
        wait(self._core.write_file(path, data))

    def read_file(self, path: PathLike) -> bytes:
        return wait(self._core.read_file(path))

    def list_files(self, path: PathLike = ".") -> builtins.list[FileInfo]:
        return wait(self._core.list_files(path))

    def upload(self, source: PathLike, destination: PathLike | None = None) -> builtins.list[str]:
        return wait(self._core.upload(source, destination))

    def download(self, source: PathLike, destination: PathLike | None = None) -> builtins.list[str]:
        return wait(self._core.download(source, destination))

    def snapshot(self, name: str | None = None) -> Snapshot:
        return wait(self._core.snapshot(name))

    def restore(
        self, snapshot: Snapshot | str, *, files: FileChoice | None = None, trust: bool = False
    ) -> Moved:
        return wait(self._core.restore(snapshot, files=files, trust=trust))

    def handoff(self, target: str, *, strict: bool = False, trust: bool = False, **options: Any) -> Sandbox:
        return Sandbox(wait(self._core.handoff(target, strict=strict, trust=trust, **options)))

    def delegate(self, target: str, *, strict: bool = False, trust: bool = False, **options: Any) -> Sandbox:
        return Sandbox(wait(self._core.delegate(target, strict=strict, trust=trust, **options)))

    def detach(self, duration: float | str | timedelta | None = None) -> None:
        wait(self._core.detach(duration))

    def stop(self) -> None:
        wait(self._core.stop())

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *details: object) -> None:
        wait(self._core.__aexit__(*details))

    def __repr__(self) -> str:
        return repr(self._core)


class Handle:
    """Get one from `start`. The work ends with its sandbox at the latest."""

    def __init__(self, core: AsyncHandle) -> None:
        self._core = core

    @property
    def status(self) -> str:
        return self._core.status

    @property
    def stdout(self) -> str:
        return self._core.stdout

    @property
    def stderr(self) -> str:
        return self._core.stderr

    @property
    def results(self) -> list[Result]:
        return self._core.results

    def read(self) -> str:
        return wait(self._core.read())

    def wait(self, timeout: float | None = None) -> Execution:
        return wait(self._core.wait(timeout))

    def cancel(self) -> None:
        wait(self._core.cancel())

    def __repr__(self) -> str:
        return repr(self._core)


class Forward:
    """Get one from `forward`."""

    def __init__(self, core: AsyncForward) -> None:
        self._core, self.port = core, core.port

    @property
    def local_port(self) -> int:
        return self._core.local_port

    @property
    def url(self) -> str:
        return self._core.url

    def stop(self) -> None:
        wait(self._core.stop())

    def __enter__(self) -> Forward:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return repr(self._core)


for _blocking, _awaited in ((Sandbox, AsyncSandbox), (Handle, AsyncHandle), (Forward, AsyncForward)):
    for _name in vars(_blocking).keys() & vars(_awaited).keys():
        if not _name.startswith("_"):
            _method = vars(_blocking)[_name]
            getattr(_method, "__func__", _method).__doc__ = getattr(_awaited, _name).__doc__
