"""Where a sandbox's Unix sockets for Dask are. Only its user can enter their folder."""

from __future__ import annotations

import os

from fabric_kernel.common.layout import socket_folder


def listening_socket(sandbox_id: str, port: int) -> str:
    return os.path.join(socket_folder(sandbox_id), f"dask-{port}")


def relay_socket(sandbox_id: str) -> str:
    """The agent's. A connection begins with a line: the id and the port that it is for."""
    return os.path.join(socket_folder(sandbox_id), "dask-relay")
