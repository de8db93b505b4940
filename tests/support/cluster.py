"""A real one-node Kubernetes cluster that holds the test images, and reaches nothing outside itself."""

import contextlib
import subprocess
from pathlib import Path

import psutil

from tests.support.engines import BARE_IMAGE, engine_folder, image_archive, put_on_path, wait_until
from tests.support.needs import CACHE, missing, need_program

PROGRAMS = CACHE / "kubernetes" / "bin"


@contextlib.contextmanager
def private_cluster():
    """Yields the environment variables with which `kubectl` reaches the cluster."""
    archive = image_archive()
    need_program("containerd")
    if not (PROGRAMS / "kubelet").exists():
        missing("Kubernetes")
    with engine_folder() as (folder, cgroup):
        namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        ends_with_us = ["setpriv", "--pdeathsig=KILL"]  # `unshare` ignores gentler signals.
        script = [Path(__file__).with_suffix(".sh"), archive, BARE_IMAGE, cgroup or ""]
        with (folder / "cluster.log").open("w") as log:
            cluster = subprocess.Popen(
                [*ends_with_us, *namespaces, "bash", *script],
                cwd=folder,
                env={"PATH": f"{PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

        def ready():
            assert cluster.poll() is None, [path.read_text()[-1500:] for path in folder.glob("*.log")]
            return (folder / "ready").exists()

        try:
            wait_until(ready, "the cluster", seconds=240)
            enter = f'exec nsenter --target {cluster.pid} --net {PROGRAMS}/kubectl "$@"'
            yield {
                **put_on_path(folder, "kubectl", enter),
                "KUBECONFIG": f"{folder}/kubeconfig",
                "KUBECACHEDIR": f"{folder}/cache",
            }
        finally:
            # When process 1 ends, the kernel ends all the others, and their mounts and interfaces.
            with contextlib.suppress(psutil.Error):
                for first in psutil.Process(cluster.pid).children():
                    first.kill()
            cluster.wait(60)
