"""Why a `.fabric` needs the user's word, and the record that they gave it.

A sandbox can write files, so a `.fabric` is obeyed unasked only while all that it asks for stays inside an
isolated sandbox and the workspace.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from fabric_kernel.config.fabric_file import FabricFile
from fabric_kernel.config.folders import FILE_NAME, find_file, find_git_root, is_home_or_above
from fabric_kernel.config.home import fabric_home, home_folder, write_atomically
from fabric_kernel.config.hosts import loopback_ports
from fabric_kernel.config.options import uses_host_python
from fabric_kernel.config.target import LOCAL_ISOLATED, Mount, Target
from fabric_kernel.config.text import read_text
from fabric_kernel.config.values import WORKSPACE
from fabric_kernel.errors import ConfigError

RECORD_VERSION = 1

_PROTECTED_NAMES = (".git", FILE_NAME, ".fabricignore")
_PYTHON_VERSION = r"(python)?3(\.\d+){0,2}t?|python"
_IMAGE_FROM_FILE = r"(dir|oci|oci-archive|docker-archive|sif|tarball):"
# Variables that choose which code a process loads, or where it fetches code from.
_STEERING_VARIABLE = (
    r"(LD|DYLD|PIP|UV|CONDA|GIT|SSH|XDG|BASH|NPM|JUPYTER|FABRIC|OPENSSL|SSL|DOCKER)_.*"
    r"|I?PYTHON(?!UNBUFFERED$|HASHSEED$|DONTWRITEBYTECODE$|UTF8$|IOENCODING$).*"
    r"|.*(PATH|HOME|_PROXY|_CA_BUNDLE|PAGER|EDITOR)|(PERL|RUBY|JAVA).*"
    r"|ENV|SHELL.*|PS4|PROMPT_COMMAND|ZDOTDIR|BROWSER|NODE_OPTIONS|VIRTUAL_ENV|MPLBACKEND|USERPROFILE|COMSPEC"
)


def placement_reasons(file: FabricFile, folder: Path) -> list[str]:
    """What the file changes just by being where it is, for a notebook in `folder`."""
    reasons = []
    if file.root != file.root.parent and (outer := find_file(file.root.parent)):
        reasons.append(f"shadows {outer}")
    repository = find_git_root(folder)
    if repository and file.root in repository.parents:
        reasons.append(f"widens the workspace beyond the git repository {repository}")
    return reasons


def content_reasons(file: FabricFile) -> list[str]:
    """Everything in the file that reaches outside the workspace or the sandbox."""
    reasons = ["opens the home folder to sandboxes"] if file.settings.get("allow_home") else []
    for target in file.all_targets():
        reasons += _target_reasons(target, file.root)
    return list(dict.fromkeys(reasons))


def steering_reasons(target: Target) -> list[str]:
    """Variables that are harmless inside a local sandbox, but anywhere else choose the code that runs."""
    return [
        f"sets {variable.name} outside a local sandbox"
        for variable in target.env
        if variable.value is not None and re.fullmatch(_STEERING_VARIABLE, variable.name.upper())
    ]


def _target_reasons(target: Target, root: Path) -> Iterator[str]:
    if target.provider not in LOCAL_ISOLATED:
        yield f"runs cells on {target.label}"
    if target.dir:
        yield f"syncs with the folder {target.dir} on the machine"
    if target.exec:
        yield f"runs {target.exec!r} on this computer"
    python = target.python
    if (
        python
        and uses_host_python(target.provider, target.image)
        and not re.fullmatch(_PYTHON_VERSION, python)
    ):
        yield f"runs {python} on this computer"
    if target.image and re.match(_IMAGE_FROM_FILE, target.image):
        yield f"reads the image {target.image} from this computer"
    for path in (target.identity, target.ssh_config, target.pod_template, target.kernel, target.rootfs):
        if path:
            yield f"reads {path}"
    for variable in target.env:
        if variable.value is None:
            yield f"forwards {variable.name}"
        elif loopback_ports([variable.value]):
            yield f"lets cells reach the port of this computer that {variable.name} names"
    for secret in target.secret:
        yield f"sends {secret.name} to {', '.join(secret.hosts)}"
    if target.proxy:
        yield "lets cells send requests through this computer"
    if target.list_needs_proxy:
        yield f"lets cells reach {', '.join(target.allowed_hosts or ())} through this computer"
    if target.network == "host":
        yield "lets cells reach this computer's loopback"
    for mount in target.mount:
        if reason := _mount_reason(mount, root):
            yield reason


def _mount_reason(mount: Mount, root: Path) -> str | None:
    source = Path(mount.source)
    if not source.is_relative_to(root):
        return f"mounts {source}, which is outside the workspace"
    if is_home_or_above(root):
        return f"mounts {source} from the home folder"
    if source == root and mount.destination == WORKSPACE:
        return None  # This is the workspace itself, which keeps its protected parts.
    if _overlaps(source, fabric_home()):
        return f"mounts Fabric's own data in {source}"
    if mount.read_only:
        return None
    # In lower case, because macOS and Windows open `.GIT` as `.git`.
    named = any(part.lower() in _PROTECTED_NAMES for part in source.relative_to(root).parts)
    holds = any(os.path.lexists(source / name) for name in _PROTECTED_NAMES)
    if named or holds or _overlaps(source, Path(sys.prefix).resolve()):
        return f"lets cells write to protected files in {source}"
    return None


def _overlaps(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def confirmed_reasons(file: FabricFile) -> list[str]:
    """The reasons that the user accepted for exactly this content at this path."""
    import json

    try:
        record = json.loads(_record_path(file).read_bytes())
        if record["version"] == RECORD_VERSION and record["digest"] == _digest(file):
            return list(record["reasons"])
    except (OSError, ValueError, LookupError, TypeError):
        pass  # A missing or damaged record confirms nothing.
    return []


def confirm(file: FabricFile, reasons: list[str]) -> None:
    """Accept this content. The reasons are kept too, so that a link pointed elsewhere later asks again."""
    import json

    record = {"version": RECORD_VERSION, "path": str(file.path), "digest": _digest(file), "reasons": reasons}
    try:
        home_folder("allowed")
        write_atomically(_record_path(file), json.dumps(record).encode())
    except OSError as error:
        raise ConfigError(
            f"Can't write to {fabric_home()}: {error.strerror}. Set FABRIC_HOME to a writable folder."
        ) from error


def _record_path(file: FabricFile) -> Path:
    return fabric_home() / "allowed" / f"{_hash([str(file.path)])}.json"


def _digest(file: FabricFile) -> str:
    # An SSH configuration or a pod template in the workspace commands as much as the file that names it.
    named = {
        path for target in file.all_targets() for path in (target.ssh_config, target.pod_template) if path
    }
    inside = [path for path in map(Path, sorted(named)) if path.is_relative_to(file.root)]
    return _hash([str(file.path), file.text, *(read_text(path) for path in inside if os.path.isfile(path))])


def _hash(texts: list[str]) -> str:
    import hashlib

    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()
