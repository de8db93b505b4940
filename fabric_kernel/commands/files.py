"""`upload`, `download`, `sync` and `exec`: the sandbox's files and its shell."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import time
from typing import Any, cast

from fabric_kernel.commands.cards import Card, Table, counted, facts
from fabric_kernel.commands.expansion import check_host_path
from fabric_kernel.commands.reports import seconds_since, skipped_files
from fabric_kernel.commands.spec import Argument, Call, Command, Flag, Result
from fabric_kernel.config.quantities import quoted
from fabric_kernel.errors import SandboxError, UsageError
from fabric_kernel.reporter import format_bytes, some_of
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.shell import as_text, in_shell
from fabric_kernel.workspace import TransferReport
from fabric_kernel.workspace.copy import Missing

_MAX_JSON_OUTPUT = 16 << 20


def _on_host(call: Call, sandbox: LiveSandbox, path: str) -> str:
    """Relative paths start at the notebook, even where the sandbox has a workspace of its own."""
    if sandbox.workspace.folder == call.session.folder:
        return path
    return os.path.join(call.session.folder, os.path.expanduser(path))


def _transferred(verb: str, report: TransferReport, started: float) -> Result:
    title = f"{verb} {counted(len(report.paths), 'file')} ({format_bytes(report.bytes)})"
    data = dataclasses.asdict(report) | {"seconds": seconds_since(started)}
    return Result(data, Card(title, [facts(to=some_of(report.paths))]))


async def _upload(call: Call) -> Result:
    started, sandbox = time.monotonic(), await call.sandbox()
    folder = (await sandbox.look_up([])).folder
    report = await sandbox.upload(_on_host(call, sandbox, call["src"]), call.get("dest"), cwd=folder)
    return _transferred("Uploaded", report, started)


async def _download(call: Call) -> Result:
    started, sandbox = time.monotonic(), await call.sandbox()
    destination = _on_host(call, sandbox, call.get("dest") or ".")
    if "src" in call.expanded and not call.has("dest"):
        check_host_path(call, posixpath.basename(call["src"].rstrip("/")))
    report = await sandbox.download(call["src"], destination, cwd=(await sandbox.look_up([])).folder)
    return _transferred("Downloaded", report, started)


async def _sync(call: Call) -> Result:
    started, sandbox = time.monotonic(), await call.sandbox()
    if (missing := call.get("missing")) not in (None, "fetch", "delete"):
        raise UsageError(f"--missing takes `fetch` or `delete`, and not {quoted(missing or '')}.")
    report = await (sandbox.resume_sync(cast("Missing", missing)) if missing else sandbox.sync())
    changes = {kind: some_of(getattr(report, kind)) for kind in ("sent", "received", "deleted", "conflicts")}
    title = (
        "The sandbox shares the workspace with this computer"
        if sandbox.is_local
        else "The workspace is in sync"
    )
    tables: list[Table] = [facts(**changes), skipped_files(report.skipped)]
    return Result(dataclasses.asdict(report) | {"seconds": seconds_since(started)}, Card(title, tables))


async def _exec(call: Call) -> Result:
    sandbox, frontend = await call.sandbox(), call.supervisor.frontend
    data: dict[str, Any] = {"stdout": "", "stderr": ""}

    def collect(stream: str, text: str) -> None:
        if len(data[stream]) < _MAX_JSON_OUTPUT:
            data[stream] += text
        else:
            data["truncated"] = True

    folder = (await sandbox.look_up([])).folder
    frontend.end_progress()
    on_output = as_text(collect if call.has("json") else frontend.write)
    code = await sandbox.run_command(in_shell(call["command"]), on_output, cwd=folder)
    if code and not call.has("json"):
        raise SandboxError(f"The command exited with code {code}. Add `|| true` to go on all the same.")
    return Result(data | {"exit_code": code}, None)


COMMANDS = (
    Command(
        "upload",
        "copy files, folders or globs into the sandbox",
        _upload,
        (Argument("src", "host-path"), Argument("dest", "sandbox-path", optional=True)),
    ),
    Command(
        "download",
        "copy files, folders or globs out of the sandbox",
        _download,
        (Argument("src", "sandbox-path"), Argument("dest", "host-path", optional=True)),
    ),
    Command(
        "sync",
        "sync the workspace's two copies now",
        _sync,
        flags=(Flag("missing", "for the files whose absence here has paused sync", "fetch|delete"),),
    ),
    Command("exec", "run a shell command in the sandbox", _exec, (Argument("command", "shell"),)),
)
