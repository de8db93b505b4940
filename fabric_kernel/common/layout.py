"""Where things are inside a sandbox."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from fabric_kernel.common.errors import AgentError

WORKSPACE_VARIABLE = "FABRIC_WORKSPACE"
# In the private folder: which folders the host wants watched, and what the kernel changed in them.
FOLDERS_FILE, TESTIMONY_FILE = "watched-folders", "testimony"


def socket_folder(sandbox_id: str) -> str:
    """Socket paths allow about a hundred bytes, so it can't be under the home folder."""
    temporary = "/tmp" if os.access("/tmp", os.W_OK) else os.environ.get("TMPDIR", "/dev/shm")
    return os.path.join(temporary, f"{sandbox_id}-{os.getuid()}")


class Layout(NamedTuple):
    workspace: str
    private: str
    """This sandbox's own files: chunks, spooled output. On a local provider the host sees them too."""
    cache: str
    """Outlives the sandbox wherever the machine does. On a local provider it is inside `private`."""
    base: str
    """Holds the base layers, one per kind of interpreter. Read-only in an isolated local sandbox."""
    layer: str
    """The writable package layer of this workspace and provider."""
    sockets: str
    local: bool
    """The host shares these folders, and is the one to remove them."""

    @classmethod
    def from_request(cls, request: dict[str, Any]) -> Layout:
        sockets = socket_folder(request["id"])
        if shared := request.get("folders"):
            return cls(**shared, cache=os.path.join(shared["private"], "cache"), sockets=sockets, local=True)
        home = request["home"]
        private = os.path.join(home, "sandboxes", request["id"])
        return cls(
            workspace=os.path.join(private, "workspace"),
            private=private,
            cache=home,
            base=os.path.join(home, "base"),
            layer=os.path.join(
                *(home, "layers", request["layer"]) if request["layer"] else (private, "layer")
            ),
            sockets=sockets,
            local=False,
        )

    @property
    def agent_socket(self) -> str:
        return os.path.join(self.sockets, "agent")

    def make_folders(self) -> None:
        for folder in (self.sockets, self.private, self.workspace, self.cache):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        self.check_sockets_are_ours()

    def check_sockets_are_ours(self) -> None:
        if os.lstat(self.sockets).st_uid != os.getuid():
            raise AgentError(f"{self.sockets} belongs to another user. Remove it, or start a new sandbox.")
