"""The handshake that begins each connection."""

import json
from typing import Any, Literal

WIRE_VERSION = 2
"""A detached sandbox outlives an upgrade of the host. Version 1 greeted without saying its version."""

Start = Literal["never", "new", "for a kernel", "again"]
"""Whether an agent that is not running is started, and why."""


def greeting(request: dict[str, Any], **answer: Any) -> bytes:
    """The line that ends the handshake. The host skips whatever comes before it, such as a banner."""
    return f"\n{request['marker']} {json.dumps({'version': WIRE_VERSION, **answer})}\n".encode()
