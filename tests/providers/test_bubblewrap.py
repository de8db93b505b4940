import os

import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.providers import bubblewrap, run_to_end
from fabric_kernel.sandbox.lifetime.record import all_records
from fabric_kernel.testing import ProviderContract
from fabric_kernel.testing.machines import new_request, open_provider
from tests.support.engines import point_at, put_on_path
from tests.support.needs import need_program
from tests.support.notebook import Notebook


class TestBubblewrap(ProviderContract):
    @pytest.fixture
    def target(self):
        need_program("bwrap")
        return Target("bubblewrap")


def test_caches_outlast_a_sandbox_but_its_home_does_not(folder):
    need_program("bwrap")
    paths = "[os.path.expandvars(path) for path in ('$XDG_CACHE_HOME/fonts', '$HOME/notes')]"
    with Notebook(folder, "bubblewrap") as notebook:
        notebook.run(f"import os\nfor path in {paths}: os.makedirs(path)")
        notebook.fabric("use bubblewrap --new")
        assert notebook.value(f"import os; list(map(os.path.exists, {paths}))") == "[True, False]"


def test_a_network_that_fails_is_named_and_leaves_one_working_sandbox(folder, tmp_path, monkeypatch):
    need_program("bwrap")
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("No sandbox here can have a network of its own.")
    point_at(monkeypatch, put_on_path(tmp_path, "slirp4netns", "echo no tap today >&2; exit 1"))
    with Notebook(folder, "bubblewrap") as notebook:
        first = notebook.run("print(6 * 7)")
        said = first.stderr + first.shown
        assert first.stdout == "42\n" and "no tap today" in said and "--network false" in said
        assert len(all_records()) == 1


async def test_cells_see_the_gpus_that_the_user_chose_and_no_other_device(tmp_path, monkeypatch):
    need_program("bwrap")
    for name in ("nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-modeset", "sda"):
        (tmp_path / name).symlink_to("/dev/zero")
    monkeypatch.setattr(bubblewrap, "_DEVICES", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    provider = open_provider(Target("bubblewrap"), tmp_path)
    machine = await provider.create(new_request())
    try:
        script = "echo /dev/nvidia* /dev/sd* $CUDA_VISIBLE_DEVICES; head -c 3 /dev/nvidia0 | wc -c"
        said = (await run_to_end(await provider.spawn(machine, ["sh", "-c", script]))).stdout.decode()
    finally:
        await provider.destroy(machine)
    assert said == "/dev/nvidia-uvm /dev/nvidia0 /dev/nvidiactl /dev/sd* 1\n3\n"


@pytest.mark.parametrize(("setting", "fix"), [("1", "apparmor_parser -r"), ("0", "Allow user namespaces")])
def test_a_refused_namespace_names_the_fix_for_this_system(setting, fix, tmp_path, monkeypatch):
    refusal = "echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
    point_at(monkeypatch, put_on_path(tmp_path, "bwrap", refusal))
    (tmp_path / "restriction").write_text(f"{setting}\n")
    monkeypatch.setattr(bubblewrap, "_APPARMOR_RESTRICTION", tmp_path / "restriction")
    monkeypatch.setattr(bubblewrap, "_problem", bubblewrap._problem.__wrapped__)
    reason = open_provider(Target("bubblewrap"), tmp_path).why_unusable()
    assert "uid map: Permission denied" in reason and fix in reason
