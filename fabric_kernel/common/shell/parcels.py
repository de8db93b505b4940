"""Plain data in files, on its way from a sandbox that isn't trusted to a shell on the host."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import shutil
import sys

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.shell.context import Context
from fabric_kernel.common.state.plain import dump_plain, load_plain
from fabric_kernel.common.state.session import session_of


@shell_requests.pack.handler
def pack(context: Context, names: list[str]) -> dict[str, shell_requests.Parcel | None]:
    parcels: dict[str, shell_requests.Parcel | None] = dict.fromkeys(names)
    for name in names:
        with contextlib.suppress(AgentError):  # Not plain data, which the host tells the user.
            data = dump_plain(context.shell.user_ns[name])
            path = _path(context, "out", name, "")
            with open(path, "wb") as file:
                file.write(data)
            parcels[name] = {"path": path, "digest": hashlib.sha256(data).hexdigest()}
    return parcels


@shell_requests.discard.handler
def discard(context: Context) -> None:
    shutil.rmtree(os.path.join(context.layout.private, "plain-out"), ignore_errors=True)


@shell_requests.make_room.handler
def make_room(context: Context, digests: dict[str, str]) -> dict[str, str]:
    paths = {name: _path(context, "in", name, digest) for name, digest in digests.items()}
    lacking = {name: path for name, path in paths.items() if not os.path.exists(path)}
    for name in lacking:
        for older in glob.glob(glob.escape(_path(context, "in", name, "")) + "*"):
            os.unlink(older)
    return lacking


@shell_requests.unpack.handler
def unpack(context: Context, digests: dict[str, str]) -> None:
    parcels = {}
    for name, digest in digests.items():
        with open(_path(context, "in", name, digest), "rb") as file:
            parcels[name] = file.read()
    assign(context, parcels=parcels)


@shell_requests.assign.handler
def assign(context: Context, parcels: dict[str, bytes]) -> None:
    session, usual = session_of(context.shell), sys.path

    def is_safe(entry: str) -> bool:
        path = os.path.realpath(entry)
        is_library = path.endswith("-packages") or path.startswith(os.path.realpath(sys.base_prefix) + os.sep)
        return is_library or not session.holds(path)

    # The data says which libraries are imported, and its sender can write a `pandas.py` in the workspace.
    sys.path = list(filter(is_safe, usual))
    try:
        context.shell.user_ns.update({name: load_plain(data) for name, data in parcels.items()})
    finally:
        sys.path = usual


def _path(context: Context, side: str, name: str, digest: str) -> str:
    folder = os.path.join(context.layout.private, f"plain-{side}")
    os.makedirs(folder, exist_ok=True)
    return os.path.join(folder, f"{hashlib.sha256(name.encode()).hexdigest()[:32]}-{digest}")
