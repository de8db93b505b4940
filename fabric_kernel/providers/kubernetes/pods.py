"""The pod that Fabric asks for, and what a pod's status means."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Mapping
from typing import Any

from fabric_kernel.config.target import Target
from fabric_kernel.errors import UsageError
from fabric_kernel.providers.cli_base import last_lines
from fabric_kernel.providers.contract import ID_TAG

Pod = dict[str, Any]

FOLDER = "/fabric"
"""A volume of Fabric's own, so that a pod may have a read-only root or run as any user."""
CONTAINER = "sandbox"

# Both scripts count in the node's uptime: no other program is needed, and no two clocks must agree.
RENEW = f"read -r now _ < /proc/uptime; echo $((${{now%.*}} + $1)) > {FOLDER}/lease"
_MAIN = f"""\
trap exit TERM
{RENEW}
while read -r now _ < /proc/uptime; do
  read -r renewed < {FOLDER}/lease && end=$renewed
  [ "${{now%.*}}" -le "$end" ] || break
  sleep 1 & wait $!
done
echo 'its lease ran out' > /dev/termination-log
"""

_HOPELESS = re.compile(
    "ErrImage.*|ImagePullBackOff|InvalidImageName|CreateContainer.*Error|RunContainerError"
)


def gpu_limit(wanted: str) -> dict[str, str]:
    match = re.fullmatch(r"(?:([\w.-]+/[\w.-]+)=)?([1-9][0-9]*)", wanted)
    if match is None:
        raise UsageError(
            "kubernetes takes --gpu COUNT, or RESOURCE=COUNT as in amd.com/gpu=1. "
            "Choose a model with a nodeSelector in --pod-template."
        )
    return {match[1] or "nvidia.com/gpu": match[2]}


def manifest(
    template: Pod, target: Target, image: str, name: str, tags: Mapping[str, str], lease: float
) -> Pod:
    """The template, with its first container made into the sandbox. Options win over the template."""
    pod = {**copy.deepcopy(template), "apiVersion": "v1", "kind": "Pod"}
    given = pod.get("metadata") or {}
    labels = {**(given.get("labels") or {}), **tags}
    pod["metadata"] = {"name": name, "labels": labels, "annotations": given.get("annotations") or {}}

    spec = pod.setdefault("spec", {})
    spec["restartPolicy"] = "Never"
    spec.setdefault("automountServiceAccountToken", False)
    spec.setdefault("enableServiceLinks", False)
    spec.setdefault("volumes", []).append({"name": "fabric", "emptyDir": {}})

    container = spec.setdefault("containers", [{}])[0]
    container.setdefault("name", CONTAINER)
    if target.image or "image" not in container:
        container["image"] = image
    # Kubernetes reads `$$` as `$`, and `$(NAME)` as a variable.
    container["command"] = ["sh", "-c", _MAIN.replace("$", "$$"), "fabric-lease"]
    container["args"] = [str(math.ceil(lease))]
    container.setdefault("securityContext", {"allowPrivilegeEscalation": False})
    container.setdefault("volumeMounts", []).append({"name": "fabric", "mountPath": FOLDER})

    resources = gpu_limit(target.gpu) if target.gpu else {}
    if target.cpus:
        resources["cpu"] = f"{math.ceil(target.cpus * 1000)}m"
    if target.memory:
        resources["memory"] = str(target.memory)
    for kind in ("requests", "limits"):
        container.setdefault("resources", {}).setdefault(kind, {}).update(resources)
    return pod


def sandbox_container(pod: Pod) -> str:
    chosen = pod["metadata"].get("annotations", {}).get("kubectl.kubernetes.io/default-container")
    names = [container["name"] for container in pod["spec"]["containers"]]
    return chosen if chosen in names and not _is_ours(pod) else names[0]


def is_running(pod: Pod) -> bool:
    return "running" in _state(pod)


def is_being_deleted(pod: Pod) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def why_ended(pod: Pod) -> str | None:
    """Kubernetes' own reason why the sandbox's container is over, or None if it is not."""
    status, ended = pod.get("status", {}), _state(pod).get("terminated")
    if is_being_deleted(pod):
        return "it was deleted"
    if status.get("phase") == "Failed" and status.get("reason"):
        return _reason(status)
    if ended is None:
        return status["phase"] if status.get("phase") in ("Succeeded", "Failed") else None
    if ended["exitCode"] == 0 and ended.get("message"):
        # The reason stays OOMKilled once any process was, even if the container lived on.
        return last_lines(ended["message"])
    if ended.get("reason") == "OOMKilled":
        return "OOMKilled: it ran out of memory. Start another with more --memory"
    return _reason(ended) if ended.get("message") else f"{_reason(ended)}, exit code {ended['exitCode']}"


def why_waiting(pod: Pod) -> str:
    """Kubernetes' own reason why a pod is not running yet."""
    status = pod.get("status", {})
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    obstacles = [entry["state"]["waiting"] for entry in containers if "waiting" in entry.get("state", {})]
    obstacles += [entry for entry in status.get("conditions", ()) if entry["status"] == "False"]
    return _reason(obstacles[0]) if obstacles else "Pending"


def is_hopeless(reason: str) -> bool:
    return _HOPELESS.fullmatch(reason.partition(":")[0]) is not None


def _is_ours(pod: Pod) -> bool:
    return ID_TAG in pod["metadata"].get("labels", {})


def _state(pod: Pod) -> dict[str, Any]:
    name = sandbox_container(pod)
    entries = pod.get("status", {}).get("containerStatuses", ())
    return next((entry.get("state", {}) for entry in entries if entry["name"] == name), {})


def _reason(source: Mapping[str, Any]) -> str:
    return ": ".join(last_lines(source[key]) for key in ("reason", "message") if source.get(key))
