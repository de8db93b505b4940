"""A real one-node cluster, which runs only while this file's tests do."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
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
from fabric_kernel.providers.kubernetes import pods
from fabric_kernel.providers.kubernetes import provider as kubernetes
from fabric_kernel.testing import ProviderContract
from fabric_kernel.testing.machines import open_provider
from tests.support.cli_providers import Starter, destroy_after_a_killed_host, is_live
from tests.support.cluster import private_cluster
from tests.support.direct_workers import check_workers_talk_directly
from tests.support.engines import BARE_IMAGE, KERNEL_IMAGE, PYTHON_IMAGE, REGISTRY, point_at, put_on_path, run
from tests.support.jobs import assert_the_morning_has_all, leave_overnight
from tests.support.notebook import until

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

STORAGE = """\
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: usual
  annotations: {{storageclass.kubernetes.io/is-default-class: "true"}}
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: PersistentVolume
metadata: {{name: disk-{name}}}
spec:
  storageClassName: usual
  accessModes: [ReadWriteOnce]
  capacity: {{storage: 100Gi}}
  hostPath: {{path: /var/lib/disk-{name}, type: DirectoryOrCreate}}
"""

# What admission webhooks do to a pod: a mesh puts its proxy first, and GKE mounts drivers and signs it.
WEBHOOKS = f"""\
import json, sys
pod = json.load(sys.stdin)
pod["metadata"]["annotations"]["autopilot.gke.io/warden-version"] = "1"
pod["spec"]["volumes"].append({{"name": "drivers", "emptyDir": {{}}}})
pod["spec"]["containers"][0]["volumeMounts"].append({{"name": "drivers", "mountPath": "/usr/local/nvidia"}})
proxy = {{"name": "mesh", "image": "{BARE_IMAGE}", "command": ["sleep", "600"]}}
pod["spec"]["containers"].insert(0, proxy)
json.dump(pod, sys.stdout)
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

    async def test_a_restricted_namespace_gets_a_pod_with_a_home_and_a_name(self, start, shown):
        kubectl("create", "namespace", "strict")
        kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted")
        kubectl("wait", "--for=create", "serviceaccount/default", "--namespace=strict")
        sandbox = await start(namespace="strict", image=PYTHON_IMAGE)
        assert "do not run as root" in shown
        script = "id -u; touch ~/.rc && python3 -c 'import getpass; print(getpass.getuser())'"
        assert await sandbox.through_link(script) == "1000\nfabric"

    async def test_a_pod_that_webhooks_changed_has_what_cells_need(self, start, tmp_path, monkeypatch):
        (tmp_path / "webhooks.py").write_text(WEBHOOKS)
        real = shutil.which("kubectl")
        changed = f'{sys.executable} -S {tmp_path}/webhooks.py | {real} "$@"'
        script = f'case " $* " in *" create "*) {changed};; *) exec {real} "$@";; esac'
        point_at(monkeypatch, put_on_path(tmp_path, "kubectl", script))
        monkeypatch.setattr(pods, "_MOST_DISK_ON_AUTOPILOT", "100Mi")
        sandbox = await start(image=PYTHON_IMAGE)

        pod = json.loads(kubectl("get", "pod", sandbox.machine.id, "--output=json"))
        mesh, ours = pod["spec"]["containers"]
        assert (mesh["name"], ours["resources"]["requests"]) == ("mesh", {"ephemeral-storage": "100Mi"})
        assert pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
        script = "head -c 70000000 /dev/zero > /dev/shm/batch && echo $LD_LIBRARY_PATH ${PATH##*:}"
        assert await sandbox.through_link(script) == "/usr/local/nvidia/lib64 /usr/local/nvidia/bin"

    async def test_the_lease_outlasts_the_login_and_its_loss_is_told(self, start, shown, own_config):
        sandbox = await start(image=BARE_IMAGE)
        provider, machine = sandbox.provider, sandbox.machine
        await provider.renew(machine, 300)
        config = Path(os.environ["KUBECONFIG"])
        logged_in = config.read_text()
        kubectl("config", "set-credentials", "admin", "--token=expired")
        try:
            await provider.renew(machine, 9000)
            await provider.close()
            for _ in range(2):
                with pytest.raises(AuthError, match="Log in to the cluster again"):
                    await provider.renew(machine, 300)
        finally:
            config.write_text(logged_in)
        assert sum("can't renew the lease" in line for line in shown.lines) == 1
        left = await sandbox.sh("read now _ < /proc/uptime; echo $(($(cat /fabric/lease) - ${now%.*}))")
        assert 8000 < int(left) <= 9000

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

    async def test_dask_workers_in_pods_talk_directly(self, target, folder):
        if target.image != KERNEL_IMAGE:
            pytest.skip("It needs the test image.")
        words = f"kubernetes --image {KERNEL_IMAGE} --env PIP_NO_INDEX=1 --trust"
        await asyncio.to_thread(check_workers_talk_directly, folder, "subprocess", words)

    @pytest.fixture
    def storage_class(self, target):
        """The default one, with a volume that a claim can take."""
        apply = ["kubectl", "apply", "--filename=-"]
        subprocess.run(apply, input=STORAGE.format(name=os.urandom(4).hex()), text=True, check=True)
        yield
        kubectl("delete", "storageclass,persistentvolumes", "--all", "--wait=false")

    async def test_a_job_leaves_its_results_on_a_volume_and_ends_its_pod(self, storage_class, folder):
        name = leave_overnight(folder, f"kubernetes --image {KERNEL_IMAGE}", "/tmp/go")["sandbox_id"]
        kubectl("exec", name, "--", "touch", "/tmp/go")
        until(lambda: kubectl("get", "pod", name, "--output=jsonpath={.status.phase}") == "Succeeded")
        assert_the_morning_has_all(folder)
        until(lambda: not kubectl("get", "pods,persistentvolumeclaims", f"--selector=fabric-id={name}"))

    async def test_a_job_runs_without_a_volume_where_it_gets_none(self, start, shown, request, monkeypatch):
        sandbox = await start({"is_job": True})
        assert "no default storage class" in shown and not sandbox.provider.keeps_results(sandbox.machine)

        request.getfixturevalue("storage_class")
        sandbox = await start({"is_job": True})
        provider, machine = sandbox.provider, sandbox.machine
        kubectl("delete", "pod", machine.id, "--now")
        (stray,) = [each.machine for each in await provider.list() if each.machine.id == machine.id]

        monkeypatch.setattr(kubernetes, "VOLUME_SECONDS", 0)
        second = await start({"is_job": True})  # The only volume is taken.
        assert "None came" in shown and not provider.keeps_results(second.machine)
        await provider.destroy(stray)
        until(lambda: not kubectl("get", "persistentvolumeclaims"))

    async def test_a_host_killed_in_mid_create_leaves_nothing(self, provider, tmp_path):
        assert not await destroy_after_a_killed_host(provider, "--output=name", tmp_path)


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
