"""What the host answers without a sandbox."""

from __future__ import annotations

import sys
from typing import Any

from fabric_kernel import __version__
from fabric_kernel.common.wire.jupyter import PROTOCOL
from fabric_kernel.sandbox.messages import Message


def kernel_info(python: str | None) -> dict[str, Any]:
    python = python or sys.version.split()[0]
    return {
        "status": "ok",
        "protocol_version": PROTOCOL,
        "implementation": "fabric",
        "implementation_version": __version__,
        "language_info": {
            "name": "python",
            "version": python,
            "mimetype": "text/x-python",
            "codemirror_mode": {"name": "ipython", "version": 3},
            "pygments_lexer": "ipython3",
            "nbconvert_exporter": "python",
            "file_extension": ".py",
        },
        "banner": f"Python {python} on Fabric {__version__}. Cells run in a sandbox; %fabric says where.\n",
        "help_links": [{"text": "Python Reference", "url": "https://docs.python.org/3/"}],
        "debugger": True,
        "supported_features": ["debugger", "kernel subshells"],
    }


def empty_reply(request: Message) -> dict[str, Any]:
    """The truth about a kernel that has run nothing."""
    content = request.read()
    cursor = content.get("cursor_pos") or 0
    replies: dict[str, dict[str, Any]] = {
        "complete_request": {"matches": [], "cursor_start": cursor, "cursor_end": cursor, "metadata": {}},
        "inspect_request": {"found": False, "data": {}, "metadata": {}},
        "history_request": {"history": []},
        "comm_info_request": {"comms": {}},
        "is_complete_request": {"status": "unknown"},
    }
    refusal = {"status": "error", "ename": "NoSandbox", "evalue": "No sandbox is running.", "traceback": []}
    return {"status": "ok", **replies[request.kind]} if request.kind in replies else refusal
