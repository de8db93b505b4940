"""The volume on which a finished job leaves its results, so that its pod can end."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from fabric_kernel.providers.contract import PARKING_FOLDER
from fabric_kernel.providers.kubernetes.pods import Pod

_NAME = "fabric-results"
_ROOM_FOR_FILES = 32 << 30


def claim(name: str, tags: Mapping[str, str], memory: int | None) -> dict[str, Any]:
    """Of the cluster's default storage class, with room for the project and for the job's variables."""
    size = _ROOM_FOR_FILES + (memory or 0)
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "labels": dict(tags)},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": f"{size >> 30}Gi"}}},
    }


def mount(pod: Pod, claim_name: str) -> None:
    spec = pod["spec"]
    container, security = spec["containers"][0], spec.get("securityContext") or {}
    user = container["securityContext"].get("runAsUser") or security.get("runAsUser")
    # A new volume is root's. An `fsGroup` would also change the owner of all in the template's volumes.
    if user and all("emptyDir" in volume for volume in spec["volumes"]):
        spec["securityContext"] = {"fsGroup": user} | security
    spec["volumes"].append({"name": _NAME, "persistentVolumeClaim": {"claimName": claim_name}})
    container["volumeMounts"].append({"name": _NAME, "mountPath": PARKING_FOLDER})


def may_be_why(reason: str) -> bool:
    """Whether a pod may be waiting for its volume. While that is being bound, the pod gives no reason."""
    return re.search("^Pending$|[Vv]olume", reason) is not None
