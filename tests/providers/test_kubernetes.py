"""A real one-node cluster, which runs only while this file's tests do."""

import asyncio
import contextlib
import json
import os
from pathlib import Path

import pytest

from fabric_kernel.config.target import EnvVar, Target
from fabric_kernel.errors import (
    AuthError,
    NotFoundError,
    ProviderError,
    QuotaError,
    SandboxGoneError,
    UnavailableError,
    UsageError,
)
from fabric_kernel.providers.kubernetes import provider as kubernetes
from fabric_kernel.testing import ProviderContract
from fabric_kernel.testing.machines import open_provider
from tests.support.cli_providers import Starter, destroy_after_a_killed_host, is_live
from tests.support.cluster import private_cluster
from tests.support.engines import BARE_IMAGE, KERNEL_IMAGE, PYTHON_IMAGE, REGISTRY, point_at, run

MEGABYTE = 1 << 20

TEMPLATE = f"""\
apiVersion: v1
kind: Pod
metadata:
  labels: {{team: data}}
spec:
  nodeSelector: {{kubernetes.io/hostname: node}}
  securityContext: {{runAsUser: 1234}}
  volumes: [{{name: scratch, emptyDir: {{}}}}]
  containers:
    - name: mine
      image: {PYTHON_IMAGE}
      securityContext: {{readOnlyRootFilesystem: true}}
      volumeMounts: [{{name: scratch, mountPath: /scratch}}]
"""


def kubectl(*arguments):
    return run({}, "kubectl", *arguments).stdout


async def cause_of_end(sandbox):
    while True:
        try:
            await sandbox.provider.attach(sandbox.machine)
        except SandboxGoneError as error:
            return str(error)
        await asyncio.sleep(0.5)


@pytest.fixture(scope="module")
def cluster():
    with private_cluster() as environment:
        yield environment


class TestKubernetes(Starter, ProviderContract):
    @pytest.fixture
    def target(self, request, monkeypatch):
        if is_live("kubernetes", request):
            return Target("kubernetes")
        point_at(monkeypatch, request.getfixturevalue("cluster"))
        return Target("kubernetes", image=KERNEL_IMAGE)

    @pytest.fixture
    def own_config(self, target, tmp_path, monkeypatch):
        copy = tmp_path / "kubeconfig"
        copy.write_text(Path(os.environ["KUBECONFIG"]).read_text())
        monkeypatch.setenv("KUBECONFIG", str(copy))

    async def test_options_and_a_template_shape_the_pod(self, start, own_config, tmp_path, monkeypatch):
        kubectl("create", "namespace", "team")
        kubectl("wait", "--for=create", "serviceaccount/default", "--namespace=team")
        kubectl("config", "set-context", "work", "--cluster=test", "--user=admin", "--namespace=team")
        (template := tmp_path / "my, pod.yaml").write_text(TEMPLATE)
        monkeypatch.setenv("TOKEN", "s3cret")
        options = {"cpus": 0.75, "memory": 300 * MEGABYTE, "env": (EnvVar("TOKEN"),)}
        sandbox = await start(image=None, context="work", pod_template=str(template), **options)

        stored = kubectl("get", "pod", sandbox.machine.id, "--namespace=team", "--output=json")
        pod, wanted = json.loads(stored), {"cpu": "750m", "memory": str(300 * MEGABYTE)}
        assert pod["spec"]["containers"][0]["resources"] == {"requests": wanted, "limits": wanted}
        assert pod["metadata"]["labels"]["team"] == "data"
        assert "s3cret" not in stored
        script = "id -u; touch /scratch/file; ls /scratch; test -e /var/run/secrets || echo no token"
        assert await sandbox.through_link(script) == "1234\nfile\nno token"

        # The handle says where the pod is, whatever the current context.
        other = open_provider(Target("kubernetes"), tmp_path)
        assert not await other.list()
        await other.destroy(sandbox.machine)
        assert "deleted" in await cause_of_end(sandbox)

    async def test_a_pod_ends_itself_when_its_lease_runs_out(self, start, provider):
        sandbox = await start(image=BARE_IMAGE)
        try:
            cause = await cause_of_end(await start({"lease": 1}, image=BARE_IMAGE))
        except ProviderError as error:  # It ended before `create` saw it run.
            cause = str(error)
        assert "its lease ran out" in cause
        await provider.renew(sandbox.machine, 1)
        assert "its lease ran out" in await cause_of_end(sandbox)
        with pytest.raises(SandboxGoneError):
            await provider.renew(sandbox.machine, 300)
        assert {entry.status for entry in await provider.list()} == {"stopped"}

    async def test_an_existing_pod_is_never_deleted_and_its_end_is_explained(self, start):
        limits = {"spec": {"containers": [{"name": "theirs", "resources": {"limits": {"memory": "32Mi"}}}]}}
        script = "until [ -e /tmp/go ]; do sleep 0.3; done; exec tail /dev/zero"
        flags = ["--restart=Never", f"--overrides={json.dumps(limits)}", "--override-type=strategic"]
        kubectl("run", "theirs", f"--image={BARE_IMAGE}", *flags, "--", "sh", "-c", script)
        sandbox = await start(image=None, pod="theirs")
        assert sandbox.machine.persistent
        await sandbox.provider.destroy(sandbox.machine)
        with contextlib.suppress(SandboxGoneError):  # It may end before `spawn` has looked at it.
            await sandbox.sh("touch /tmp/go")
        assert "OOMKilled: it ran out of memory" in await cause_of_end(sandbox)
        with pytest.raises(NotFoundError, match="no pod default/absent"):
            await start(image=None, pod="absent")

    async def test_a_pod_that_cannot_start_gives_the_reason(self, start, shown, provider, monkeypatch):
        monkeypatch.setattr(kubernetes, "AUTOSCALER_SECONDS", 0.5)
        with pytest.raises(QuotaError, match=r"Unschedulable: 0/1 nodes .* Insufficient nvidia.com/gpu"):
            await start(gpu="1")
        assert ": Unschedulable: " in shown
        with pytest.raises(ProviderError, match=rf"(ErrImagePull|ImagePullBackOff): .*{REGISTRY}/absent:1"):
            await start(image=f"{REGISTRY}/absent:1")
        assert not await provider.list()

    async def test_bad_input_is_named(self, start, own_config, tmp_path):
        kubectl("create", "namespace", "full")
        kubectl("create", "quota", "none", "--hard=pods=0", "--namespace=full")
        kubectl("wait", "--for=create", "serviceaccount/default", "--namespace=full")
        kubectl("wait", "--for=jsonpath={.status.used.pods}=0", "quota/none", "--namespace=full")
        kubectl("config", "set-credentials", "expired", "--token=old")
        kubectl("config", "set-context", "expired", "--cluster=test", "--user=expired")
        (service := tmp_path / "service.yaml").write_text(TEMPLATE.replace("kind: Pod", "kind: Service"))
        (typo := tmp_path / "typo.yaml").write_text(TEMPLATE.replace("nodeSelector", "nodeSelecter"))
        for options, error, words in [
            ({"namespace": "full"}, QuotaError, "exceeded quota: none"),
            ({"namespace": "absent"}, UsageError, "Give another --namespace"),
            ({"context": "absent"}, UnavailableError, "get-contexts"),
            ({"context": "expired"}, AuthError, "Log in to the cluster again"),
            ({"pod_template": str(service)}, UsageError, "not a Pod"),
            ({"pod_template": str(typo)}, ProviderError, "nodeSelecter"),
            ({"pod_template": str(tmp_path / "absent")}, UsageError, "no such file"),
        ]:
            with pytest.raises(error, match=words):
                await start(**options)

    async def test_a_host_killed_in_mid_create_leaves_nothing(self, provider, tmp_path):
        assert not await destroy_after_a_killed_host(provider, "create", tmp_path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"network": False}, "NetworkPolicy"),
        ({"gpu": "A100"}, "nodeSelector"),
        ({"pod": "theirs", "memory": 1 << 30}, "can't take --memory"),
        ({"pod": "deploy/web"}, "not a pod's name"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, complaint, tmp_path):
    with pytest.raises(UsageError, match=complaint):
        open_provider(Target("kubernetes", **options), tmp_path).check_options()
