"""The `kubernetes` provider: makes, reaches and deletes pods through `kubectl`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import math
import re
import time
from collections.abc import Sequence
from typing import Any

from fabric_kernel.config.target import Target
from fabric_kernel.errors import (
    AuthError,
    NotFoundError,
    ProviderError,
    QuotaError,
    SandboxGoneError,
    TransientError,
    UsageError,
)
from fabric_kernel.providers.contract import (
    ID_TAG,
    LEASE_SECONDS,
    OWNER_TAG,
    PARKING_FOLDER,
    Host,
    Listing,
    Machine,
    Request,
)
from fabric_kernel.providers.kubernetes import pods, volumes
from fabric_kernel.providers.kubernetes.kubectl import DRY_RUN, Kubectl, creation, pod_name
from fabric_kernel.providers.kubernetes.lease import LeaseStream
from fabric_kernel.providers.kubernetes.pods import Pod
from fabric_kernel.reporter import format_duration

START_SECONDS = 1800.0
"""A new node and a large image can take this long."""
AUTOSCALER_SECONDS = 30.0
"""How long an autoscaler gets to claim a pod that fits on no node."""
VOLUME_SECONDS = 120.0

_POD_OPTIONS = frozenset({"image", "cpus", "memory", "gpu", "pod_template"})
_CLAIMS = "persistentvolumeclaims"
_HOME = f"{pods.FOLDER}/home"
_WRAPPER = ("sh", "-c", pods.SET_ENVIRONMENT, "sh")


class _NoVolumeError(ProviderError):
    """A job's pod can't have its volume."""


class KubernetesProvider(Kubectl):
    """A machine's handle holds `context`, `namespace`, `pod`, `container`, `uid` and `has_volume`."""

    name = "kubernetes"
    summary = "a pod in your cluster, through kubectl"
    options = _POD_OPTIONS | {"context", "namespace", "pod"}
    leased = True
    lease_command = pods.LEASE_COMMAND
    shares_network = True

    def __init__(self, target: Target, host: Host) -> None:
        super().__init__(target, host)
        self._leases: dict[str, LeaseStream] = {}
        self._warned_of_login = False

    def check_options(self) -> None:
        if self.must_limit_network:
            raise UsageError(
                "kubernetes can't honour --network: only your cluster knows whether it enforces a "
                "NetworkPolicy. Leave it out, and give the pod your own policy's labels in --pod-template."
            )
        super().check_options()
        if self.target.gpu:
            pods.gpu_limit(self.target.gpu)
        if self.target.pod is None:
            return
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", self.target.pod):
            raise UsageError(f"'{self.target.pod}' is not a pod's name. `kubectl get pods` lists them.")
        if clashes := sorted(_POD_OPTIONS.intersection(self.target.given_options())):
            flag = "--" + clashes[0].replace("_", "-")
            raise UsageError(f"--pod attaches to a pod as it is, so it can't take {flag}. Leave one out.")

    async def create(self, request: Request) -> Machine:
        machine = Machine(request.id, await self._current_scope(), persistent=self.target.pod is not None)
        machine.handle["pod"] = self.target.pod or request.id
        if machine.persistent:
            await self._until_usable(machine)
            return machine
        machine.home = _HOME
        if request.is_job:
            try:
                await self._claim_volume(machine)
                await self._start_pod(machine, request.lease)
                return machine
            except _NoVolumeError as error:
                self.host.reporter.notice(
                    f"The job gets no volume for its results, so its pod stays until they are home. {error}"
                )
                await self._delete_pod(machine)
                await self._delete_volume(machine)
        await self._start_pod(machine, request.lease)
        return machine

    async def start_again(self, machine: Machine) -> Machine | None:
        claim = ("get", _CLAIMS, machine.id, "--ignore-not-found", "--output=name")
        if not (self.parking(machine) and await self.call(*self._scope(machine), *claim)):
            return None
        machine = dataclasses.replace(machine, handle=dict(machine.handle))
        try:
            await self._delete_pod(machine)
            await self._start_pod(machine, LEASE_SECONDS, with_gpus=False)
        except (QuotaError, _NoVolumeError):  # The volume may be on a node that takes only pods with a GPU.
            await self._delete_pod(machine)
            await self._start_pod(machine, LEASE_SECONDS)
        return machine

    async def _claim_volume(self, machine: Machine) -> None:
        claim = json.dumps(volumes.claim(machine.id, self.tags(machine.id), self.target.memory)).encode()
        try:
            admitted = await self.call_json(*self._scope(machine), *DRY_RUN, stdin=claim)
        except TransientError:
            raise
        except ProviderError as error:
            raise _NoVolumeError(f"The cluster refuses a claim. {error}") from None
        if not admitted["spec"].get("storageClassName"):
            raise _NoVolumeError("The cluster has no default storage class.")
        machine.handle["has_volume"] = True
        await self._create_object(machine, claim)

    async def _start_pod(self, machine: Machine, lease: float, *, with_gpus: bool = True) -> None:
        template, tags = await self._read_template(), self.tags(machine.id)
        try:
            pod = pods.manifest(template, self.target, self.image, machine.id, tags, lease)
        except (AttributeError, LookupError, TypeError):
            raise self._bad_template("its spec needs lists of containers and volumes") from None
        if template.get("metadata", {}).get("namespace") not in (None, machine.handle.get("namespace")):
            raise UsageError("The pod template names another namespace. Give that one as --namespace.")
        if not with_gpus:
            pods.drop_gpus(pod)
        await self._fit_to_cluster(machine, pod)
        if self.parking(machine):
            volumes.mount(pod, machine.id)
        await self._create_object(machine, json.dumps(pod).encode())
        await self._until_usable(machine)
        if self.parking(machine) and not await self._can_write_to_volume(machine):
            raise _NoVolumeError("The pod's user can't write to one. Set `fsGroup` in --pod-template.")
        await self._open_lease(machine)

    async def _until_usable(self, machine: Machine) -> None:
        pod = await self._wait_until_running(machine)
        machine.handle.update(container=pods.sandbox_container(pod), uid=pod["metadata"]["uid"])

    async def _can_write_to_volume(self, machine: Machine) -> bool:
        script = f"[ ! -w {PARKING_FOLDER} ] || echo yes"
        return "yes" in await self.call(*self.exec_arguments(machine, terminal=False), "sh", "-c", script)

    async def _wait_until_running(self, machine: Machine) -> Pod:
        name, started = machine.handle["pod"], time.monotonic()
        while True:
            pod = await self._get(machine)
            if pod is None:
                raise NotFoundError(
                    f"There is no pod {self._describe(machine)}. Check --pod and --namespace."
                )
            if cause := pods.why_ended(pod):
                raise ProviderError(f"The pod {self._describe(machine)} has ended: {cause}.")
            if pods.is_running(pod):
                return pod
            reason, waited = pods.why_waiting(pod), time.monotonic() - started
            self.host.reporter.progress(f"Waiting for the pod {name}: {reason}")
            if pods.is_hopeless(reason) or waited > START_SECONDS:
                raise ProviderError(f"The pod can't start. {reason}. Check --image and --pod-template.")
            stuck = reason.startswith("Unschedulable") and waited > AUTOSCALER_SECONDS
            if self.parking(machine) and volumes.may_be_why(reason):
                if waited > VOLUME_SECONDS and not await self._node_is_coming(machine):
                    raise _NoVolumeError(f"None came in {format_duration(VOLUME_SECONDS)}: {reason}.")
            elif stuck and not await self._node_is_coming(machine):
                raise QuotaError(f"The pod fits on no node. {reason}. Ask for less, or check --pod-template.")
            await asyncio.sleep(min(0.2 + waited / 10, 3.0))

    def exec_arguments(self, machine: Machine, *, terminal: bool) -> Sequence[str]:
        flags = ["--stdin", *(["--tty"] if terminal else [])]
        if container := machine.handle.get("container"):
            flags.append(f"--container={container}")
        return [*self._scope(machine), "exec", *flags, pod_name(machine), "--", *_WRAPPER]

    async def attach(self, machine: Machine) -> None:
        pod = await self._get(machine)
        if pod is None or machine.handle.get("uid") not in (None, pod["metadata"]["uid"]):
            cause: str | None = "it was deleted"
        else:
            cause = pods.why_ended(pod)
        if cause:
            raise SandboxGoneError(f"The pod {self._describe(machine)} has ended: {cause}.")

    async def renew(self, machine: Machine, seconds: float) -> None:
        if machine.persistent:
            return
        if (lease := self._leases.get(machine.id)) and await lease.renew(math.ceil(seconds)):
            return
        await self._close_lease(machine.id)
        script = (*pods.LEASE_COMMAND, str(math.ceil(seconds)))
        try:
            await self.call(*self.exec_arguments(machine, terminal=False), *script)
        except AuthError as error:
            if not self._warned_of_login:
                self._warned_of_login = True
                self.host.reporter.warn(
                    f"Fabric can't renew the lease of the pod {self._describe(machine)}, which ends with its "
                    f"variables when that runs out. {error}"
                )
            raise
        except ProviderError:
            await self.attach(machine)
            raise
        self._warned_of_login = False
        await self._open_lease(machine)

    async def _open_lease(self, machine: Machine) -> None:
        lease = await LeaseStream.open(self.command(*self.exec_arguments(machine, terminal=False)))
        if self._leases.setdefault(machine.id, lease) is not lease:
            await lease.close()  # Two renewals ran at once.

    async def _close_lease(self, sandbox_id: str) -> None:
        if lease := self._leases.pop(sandbox_id, None):
            await lease.close()

    async def close(self) -> None:
        for sandbox_id in tuple(self._leases):
            await self._close_lease(sandbox_id)

    async def destroy(self, machine: Machine) -> None:
        await self._close_lease(machine.id)
        if machine.persistent or self.target.pod:
            return
        if not machine.handle:
            await self.wait_for_creation(*creation(machine))
            machine = Machine(machine.id, await self._current_scope())
            with contextlib.suppress(AuthError):  # Then none was made.
                await self._delete(machine, _CLAIMS, "--wait=false")
        await self._delete(machine, "pods", "--wait=false", "--now")
        await self._delete_volume(machine)

    async def _delete_pod(self, machine: Machine) -> None:
        """Returns once its name is free."""
        await self._close_lease(machine.id)
        await self._delete(machine, "pods", "--wait=false", "--now")
        async with asyncio.timeout(START_SECONDS):  # kubectl's own wait needs the right to watch.
            while await self._get(machine):
                await asyncio.sleep(0.2)

    async def _delete_volume(self, machine: Machine) -> None:
        if machine.handle.get("has_volume"):
            await self._delete(machine, _CLAIMS, "--wait=false")
            del machine.handle["has_volume"]

    async def list(self) -> Sequence[Listing]:
        scope = Machine("", await self._current_scope())
        selector = f"--selector={OWNER_TAG}={self.host.owner},{ID_TAG}"

        async def find(kind: str) -> dict[str, Any]:
            found = await self.call_json(*self._scope(scope), "get", kind, selector, "--output=json")
            living = (each for each in found["items"] if not pods.is_being_deleted(each))
            return {each["metadata"]["labels"][ID_TAG]: each for each in living}

        listings = {name: _listing(pod, scope) for name, pod in (await find("pods")).items()}
        with contextlib.suppress(AuthError):  # Jobs then get no volumes.
            for name in await find(_CLAIMS):
                alone = Listing(Machine(name, dict(scope.handle), home=_HOME), "stopped")
                listings.setdefault(name, alone).machine.handle["has_volume"] = True
        return [*listings.values()]


def _listing(pod: Pod, scope: Machine) -> Listing:
    handle = {**scope.handle, "pod": pod["metadata"]["name"], "container": pods.sandbox_container(pod)}
    status = "stopped" if pods.why_ended(pod) else "running" if pods.is_running(pod) else "starting"
    return Listing(Machine(pod["metadata"]["labels"][ID_TAG], handle, home=_HOME), status)
