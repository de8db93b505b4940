"""The calls to `kubectl` that make, read and delete a sandbox's objects, and what its complaints mean."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from fabric_kernel.errors import (
    AuthError,
    ConflictError,
    ProviderError,
    QuotaError,
    TransientError,
    UnavailableError,
    UsageError,
)
from fabric_kernel.providers.cli_base import CliProvider
from fabric_kernel.providers.contract import (
    ID_TAG,
    Machine,
)
from fabric_kernel.providers.kubernetes import pods
from fabric_kernel.providers.kubernetes.pods import Pod

_NODE_IS_COMING = {"TriggeredScaleUp", "Nominated"}
DRY_RUN = ("create", "--dry-run=server", "--filename=-", "--output=json")


class _PodSecurityError(ProviderError):
    """The namespace's Pod Security level refused the pod."""


class Kubectl(CliProvider):
    program = "kubectl"
    install_hint = "Install it, and log in to your cluster."
    symptoms = (
        ("AlreadyExists", ConflictError, "Delete that pod."),
        ("exceeded quota", QuotaError, "Ask for less, or stop another sandbox."),
        ("failed quota", ProviderError, "Meet that rule with options or --pod-template."),
        ("violates PodSecurity", _PodSecurityError, "Change that in --pod-template."),
        (
            "Unauthorized|must be logged in|(getting|provide) credentials",
            AuthError,
            "Log in to the cluster again.",
        ),
        (
            'cannot [a-z]+ resource "persistentvolumeclaims"',
            AuthError,
            "Fabric needs to create, get, list and delete persistentvolumeclaims for that.",
        ),
        ("cannot [a-z]+ resource", AuthError, "Fabric needs to create, get, list, delete and exec pods."),
        ("namespaces .* not found", UsageError, "Give another --namespace."),
        (
            "current-context|context .* (does not exist|not found)"
            "|cannot locate context|context was not found",
            UnavailableError,
            "Give --context; `kubectl config get-contexts` lists them.",
        ),
        (
            "refused|unable to connect|timeout|timed out|TooManyRequests|ServiceUnavailable|InternalError"
            "|unable to handle the request|connection reset|unexpected EOF|error dialing backend",
            TransientError,
            "See that the cluster can be reached: `kubectl cluster-info`.",
        ),
    )

    async def _create_object(self, machine: Machine, manifest: bytes) -> None:
        # The name is ours alone, so a conflict means that an earlier try's reply was lost.
        with contextlib.suppress(ConflictError):
            arguments = (*self._scope(machine), *creation(machine), "--filename=-", "--output=name")
            await self.call_to_create(*arguments, stdin=manifest)

    async def _fit_to_cluster(self, machine: Machine, pod: Pod) -> None:
        """Change the manifest to suit the cluster's admission rules, which a dry run shows."""
        dry_run = (*self._scope(machine), *DRY_RUN)
        try:
            admitted = await self.call_json(*dry_run, stdin=json.dumps(pod).encode())
        except _PodSecurityError:
            pods.restrict(pod)
            admitted = await self.call_json(*dry_run, stdin=json.dumps(pod).encode())
            self.host.reporter.notice(
                "This namespace enforces restricted Pod Security, so cells and --setup do not run as root."
            )
        pods.request_disk(pod, admitted)

    async def _current_scope(self) -> dict[str, str]:
        """The context and namespace to record, so that `kubectl config use-context` can't lose the pod."""
        try:
            config = await self.call_json(*self._scope(), "config", "view", "--minify", "--output=json")
        except UnavailableError:
            # Inside a pod, kubectl works without a configuration.
            if self.target.context or self.why_unusable() or "KUBERNETES_SERVICE_HOST" not in os.environ:
                raise
            return {}
        context = config["contexts"][0]
        namespace = self.target.namespace or context["context"].get("namespace") or "default"
        return {"context": context["name"], "namespace": namespace}

    async def _read_template(self) -> Pod:
        path = self.target.pod_template
        if path is None:
            return {}
        if not os.path.isfile(path):
            raise self._bad_template("there is no such file")
        # kubectl reads the YAML, without asking the cluster. It would split a plain path at commas.
        to_json = ("label", "--local", "--overwrite", "--filename=-", "--output=json", f"{ID_TAG}=new")
        try:
            template = await self.call_json(*to_json, stdin=Path(path).read_bytes())
        except (OSError, ProviderError) as error:
            raise self._bad_template(str(error).rstrip(".")) from None
        if not template or template.get("kind") != "Pod":
            raise self._bad_template("it is not a Pod")
        return template

    def _bad_template(self, cause: str) -> UsageError:
        return UsageError(
            f"Can't use the pod template {self.target.pod_template}: {cause}. "
            "Give a file with one manifest of `apiVersion: v1` and `kind: Pod`."
        )

    async def _node_is_coming(self, machine: Machine) -> bool:
        about = f"--field-selector=involvedObject.name={machine.handle['pod']}"
        try:
            events = await self.call_json(*self._scope(machine), "get", "events", about, "--output=json")
        except AuthError:
            return True  # The user may not read events, so an autoscaler can't be ruled out.
        return any(event.get("reason") in _NODE_IS_COMING for event in events["items"])

    async def _delete(self, machine: Machine, kind: str, *flags: str) -> None:
        # By label, never by name: what Fabric did not make for this sandbox can't match.
        selector = "--selector=" + ",".join(f"{tag}={value}" for tag, value in self.tags(machine.id).items())
        await self.call(*self._scope(machine), "delete", kind, selector, *flags)

    async def _get(self, machine: Machine) -> Pod | None:
        arguments = ("get", "pod", pod_name(machine), "--ignore-not-found", "--output=json")
        return await self.call_json(*self._scope(machine), *arguments)

    def _scope(self, machine: Machine | None = None) -> Sequence[str]:
        handle = machine.handle if machine else {}
        scope = {key: handle.get(key) or getattr(self.target, key) for key in ("context", "namespace")}
        return [f"--{key}={value}" for key, value in scope.items() if value]

    def _describe(self, machine: Machine) -> str:
        return "/".join(filter(None, [machine.handle.get("namespace"), pod_name(machine)]))


def creation(machine: Machine) -> Sequence[str]:
    """Arguments of `create` that hold the sandbox's id, so that `destroy` can find a call that still runs."""
    return ("create", f"--field-manager={machine.id}")


def pod_name(machine: Machine) -> str:
    return machine.handle.get("pod", machine.id)
