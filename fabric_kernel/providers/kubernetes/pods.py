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
LEASE_COMMAND = ("sh", "-c", RENEW, "sh")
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

# Runs before each command, since a pod's spec can neither extend the image's PATH nor test its home folder.
SET_ENVIRONMENT = f"""\
if [ -d /usr/local/nvidia ]; then
  export PATH="$PATH:/usr/local/nvidia/bin"
  export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}/usr/local/nvidia/lib64"
fi
if [ ! -w "${{HOME:-}}" ] && [ -w {FOLDER} ]; then export HOME={FOLDER}/user; mkdir -p "$HOME"; fi
id -un > /dev/null 2>&1 || export USER="${{USER:-fabric}}"
exec "$@"
"""

_ANNOTATIONS = {
    # Autoscalers would evict the pod to empty a node, and nothing would start it again.
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    # A mesh's proxy then ends with the lease, and does not keep the pod's resources held.
    "sidecar.istio.io/nativeSidecar": "true",
    "config.alpha.linkerd.io/proxy-enable-native-sidecar": "true",
}
_MESH_PROXIES = ("istio-proxy", "linkerd-proxy")
_UNPRIVILEGED_USER = 1000
_MOST_DISK_ON_AUTOPILOT = "10Gi"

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
    annotations = {**_ANNOTATIONS, **(given.get("annotations") or {})}
    pod["metadata"] = {"name": name, "labels": labels, "annotations": annotations}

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
    if not _mounts(container, "/dev/shm"):
        # The default holds 64 MB, which kills the workers of a data loader.
        spec["volumes"].append({"name": "fabric-shm", "emptyDir": {"medium": "Memory"}})
        container["volumeMounts"].append({"name": "fabric-shm", "mountPath": "/dev/shm"})

    resources = gpu_limit(target.gpu) if target.gpu else {}
    if target.cpus:
        resources["cpu"] = f"{math.ceil(target.cpus * 1000)}m"
    if target.memory:
        resources["memory"] = str(target.memory)
    for kind in ("requests", "limits"):
        container.setdefault("resources", {}).setdefault(kind, {}).update(resources)
    return pod


def drop_gpus(pod: Pod) -> None:
    """And any other device, whose name has a domain."""
    resources = pod["spec"]["containers"][0]["resources"]
    for kind in ("requests", "limits"):
        resources[kind] = {name: amount for name, amount in resources[kind].items() if "/" not in name}


def restrict(pod: Pod) -> None:
    """Add what the `restricted` Pod Security level demands. The template's own settings stay."""
    spec = pod["spec"]
    wanted = {
        "runAsNonRoot": True,
        "runAsUser": _UNPRIVILEGED_USER,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    spec["securityContext"] = wanted | (spec.get("securityContext") or {})
    for container in (*spec["containers"], *(spec.get("initContainers") or ())):
        wanted = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        container["securityContext"] = wanted | (container.get("securityContext") or {})


def request_disk(pod: Pod, admitted: Pod) -> None:
    """GKE Autopilot evicts a pod that writes more than it asked for, which by default is 1 GiB.

    `admitted` is the pod as the cluster would store it. Elsewhere a request could keep it off small nodes.
    """
    resources = pod["spec"]["containers"][0]["resources"]
    on_autopilot = any(
        key.startswith("autopilot.gke.io/") for key in admitted["metadata"].get("annotations", ())
    )
    if on_autopilot and "ephemeral-storage" not in resources["requests"] | resources["limits"]:
        for kind in ("requests", "limits"):
            resources[kind]["ephemeral-storage"] = _MOST_DISK_ON_AUTOPILOT


def sandbox_container(pod: Pod) -> str:
    """The name of the container that runs cells. A service mesh may have put its own first."""
    containers = pod["spec"]["containers"]
    default = pod["metadata"].get("annotations", {}).get("kubectl.kubernetes.io/default-container")

    def rank(container: dict[str, Any]) -> tuple[bool, ...]:
        name = container["name"]
        return _is_ours(pod) and _mounts(container, FOLDER), name == default, name not in _MESH_PROXIES

    return max(containers, key=rank)["name"]


def _mounts(container: Mapping[str, Any], path: str) -> bool:
    return any(mount["mountPath"].rstrip("/") == path for mount in container.get("volumeMounts", ()))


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
