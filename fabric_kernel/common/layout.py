"""Where things are inside a sandbox."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, NamedTuple

from fabric_kernel.common.errors import AgentError

WORKSPACE_VARIABLE = "FABRIC_WORKSPACE"
# In the private folder: which folders the host wants watched, and what the kernel changed in them.
FOLDERS_FILE, TESTIMONY_FILE = "watched-folders", "testimony"
ISOLATED_PRIVATE = "/fabric/private"
"""Where an isolated local sandbox sees its private folder."""
AGENT_PID_FILE = "agent.pid"
"""On Windows, among the sockets."""
FOLDER_REMOVED = 3
"""The exit code of an agent that removed its private folder, which its threads may have made again."""
_PROJECTS = "projects"
_LEAST_ROOM = 50 * 10**6


def socket_folder(sandbox_id: str) -> str:
    """Socket paths allow about a hundred bytes, so it can't be under the home folder."""
    if sys.platform == "win32":  # Only the user can read there, and unlike in TEMP, nothing is cleared.
        return os.path.join(os.environ["LOCALAPPDATA"], "fabric-kernel-running", sandbox_id)
    temporary = "/tmp" if os.access("/tmp", os.W_OK) else os.environ.get("TMPDIR", "/dev/shm")
    return os.path.join(temporary, f"{sandbox_id}-{os.getuid()}")


def disk_id(data_folder: str) -> str:
    """Kept as the target of a link, which needs no free block, and of which two agents make only one."""
    if not data_folder:
        return ""
    path = os.path.join(data_folder, "disk-id")
    try:
        with contextlib.suppress(FileExistsError):
            os.symlink(os.urandom(8).hex(), path)
        return os.readlink(path)
    except OSError:  # The file system has no links.
        return ""


def _is_container_of_this_launch() -> bool:
    """As after `docker run`: the first process is Fabric's, so the machine ends when that does."""
    try:
        with open("/proc/1/cmdline", "rb") as file:
            return b"from fabric_kernel.agent import connect" in file.read()
    except OSError:
        return False


def _data_folder(chosen: str | None, cache: str, project: str) -> str:
    """The one that has the project, else `chosen`, else the account's. `cache` serves if that has no room."""
    share = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    usual = os.path.abspath(os.path.join(share, "fabric-kernel"))
    for folder in (usual, cache) if _is_among_fabrics(project) else ():
        if os.path.isdir(os.path.join(folder, _PROJECTS, project)):
            return folder  # Its files store its path.
    folder = os.path.abspath(chosen or usual)
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        disk = os.statvfs(folder)
        is_full = (
            disk.f_bavail * disk.f_frsize < _LEAST_ROOM and os.stat(folder).st_dev != os.stat(cache).st_dev
        )
    except OSError:
        return cache
    return folder if os.access(folder, os.W_OK) and not is_full else cache


def _is_among_fabrics(project: str) -> bool:
    return project[:1] not in ("", "/", "~")


def _project_folder(data: str, project: str) -> str:
    if _is_among_fabrics(project):
        return os.path.join(data, _PROJECTS, project)
    folder = os.path.abspath(os.path.expanduser(project))
    for kept in (os.path.expanduser("~"), data):
        if os.path.join(os.path.realpath(kept), "").startswith(os.path.join(os.path.realpath(folder), "")):
            raise AgentError(f"--dir: {folder} holds far more than a project. Name a folder in it.", "usage")
    return folder


def data_folder_of(project_folder: str) -> str:
    projects = os.path.dirname(os.path.dirname(project_folder))
    if os.path.basename(projects) != _PROJECTS:
        raise AgentError(f"Fabric did not make {project_folder}. Remove it yourself.", "usage")
    return os.path.dirname(projects)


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
    data: str = ""
    """On a remote machine, what Fabric keeps there that is no cache: the projects' folders."""
    temporary_disk: bool = False
    """What cells write outside the workspace ends with the sandbox."""

    @classmethod
    def from_request(cls, request: dict[str, Any]) -> Layout:
        sockets = socket_folder(request["id"])
        if shared := request.get("folders"):
            return cls(
                **shared,
                cache=os.path.join(shared["private"], "cache"),
                sockets=sockets,
                local=True,
                temporary_disk=shared["private"] == ISOLATED_PRIVATE,
            )
        home, project = request["home"], request.get("project")
        private = os.path.join(home, "sandboxes", request["id"])
        data = _data_folder(request.get("data"), home, project) if project is not None else ""
        return cls(
            workspace=_project_folder(data, project) if project else os.path.join(private, "workspace"),
            private=private,
            cache=home,
            base=os.path.join(home, "base"),
            layer=os.path.join(
                *(home, "layers", request["layer"]) if request["layer"] else (private, "layer")
            ),
            sockets=sockets,
            local=False,
            data=data,
            temporary_disk=bool(request.get("temporary_disk")) or _is_container_of_this_launch(),
        )

    @property
    def has_private_workspace(self) -> bool:
        return os.path.dirname(self.workspace) == self.private

    @property
    def may_be_purged(self) -> bool:
        """Whether others than the sandbox's own processes and the host may delete files in the workspace."""
        return not (self.local or self.temporary_disk)

    @property
    def agent_socket(self) -> str:
        return os.path.join(self.sockets, "agent")

    def make_folders(self) -> None:
        if self.has_private_workspace:
            os.makedirs(self.private, mode=0o700, exist_ok=True)
        try:
            os.makedirs(self.workspace, mode=0o700, exist_ok=True)
        except OSError as error:
            cause = f"The project's folder can't be made at {self.workspace}: {error.strerror}."
            raise AgentError(f"{cause} Choose another with --dir.", "usage") from error
        for folder in (self.sockets, self.private, self.cache):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        self.check_sockets_are_ours()

    def check_sockets_are_ours(self) -> None:
        if sys.platform != "win32" and os.lstat(self.sockets).st_uid != os.getuid():
            raise AgentError(f"{self.sockets} belongs to another user. Remove it, or start a new sandbox.")
