import asyncio
import importlib.metadata
import os
import sys
import sysconfig
import time

import pytest

from fabric_kernel.common.packages import pip_settings, retention
from fabric_kernel.common.packages.installer import Installer
from fabric_kernel.common.packages.pythons import probe
from fabric_kernel.config.target import Target
from fabric_kernel.errors import NotFoundError, SandboxError, UsageError
from fabric_kernel.packages import Layers
from fabric_kernel.packages.host_python import uv_program
from fabric_kernel.packages.platforms import Platform
from tests.support.engines import PYTHON_IMAGE, use_engine
from tests.support.environments import bare_python
from tests.support.needs import need_program
from tests.support.pythons import need_python
from tests.support.sshd import Sshd


def installs(environment):
    return [step for step in environment.told.steps if step.startswith("Installing")]


async def test_installs_go_to_a_layer_that_lasts_and_that_subprocess_never_sees(sandboxes):
    need_program("bwrap")
    index = sandboxes.new_index()
    for name in ("by-pip", "by-uv"):
        index.add(
            name,
            "1.0",
            {f"{name.replace('-', '_')}.py": "def main(): print('ran')"},
            scripts={name: f"{name.replace('-', '_')}:main"},
        )
    drawing = "charts-1.0.data/data/share/jupyter/labextensions/charts/package.json"
    index.add("charts", "1.0", {"charts.py": "", drawing: "{}"})
    first, twin = await asyncio.gather(*(sandboxes.start("bubblewrap", "my work", index) for _ in range(2)))
    assert not installs(first)
    said = await first.run("%pip install by-pip\n%uv pip install by-uv charts")
    assert "JupyterLab needs its own copy of charts to draw" in said
    assert "JupyterLab" not in await first.run("%uv pip install charts")
    assert await twin.run("import by_pip, by_uv, pytest; by_uv.main()") == "ran"
    assert await first.shell("by-pip; python -c 'import by_uv; by_uv.main()'") == "ran\nran"
    assert await first.run("open('/fabric/base/x', 'w')") == "OSError"
    assert await first.packages.prepare() == sys.version.split()[0]
    assert (await first.shell("echo $PATH")).count("/fabric/layer") == 1
    await sandboxes.stop(first)
    await sandboxes.stop(twin)

    assert await (await sandboxes.start("bubblewrap", "my work")).run("import by_pip, by_uv") == ""
    assert (
        await (await sandboxes.start("subprocess", "my work")).run("import by_pip") == "ModuleNotFoundError"
    )
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("by-pip")


async def test_a_bare_ssh_host_without_a_network_gets_wheels_from_the_host(sandboxes, visible_path):
    python = bare_python(need_python("3.12"), visible_path / "bare")
    with Sshd(python=python) as host:
        with pytest.raises(SandboxError, match=r"Python 3\.12 .* lacks ipykernel, and it can't be had"):
            await sandboxes.start(host.target)
        sandboxes.host_index.add_kernel()
        first = await sandboxes.start(host.target, "work")
        assert first.sandbox.python.startswith("3.12.") and installs(first)
        first.index.add("tiny", "1.0")
        await first.run("import xxhash\n%pip install tiny")
        await sandboxes.stop(first)

        second = await sandboxes.start(host.target, "work")
        assert await second.run("import tiny, xxhash; print(tiny.__version__)") == "1.0"
        assert not installs(second)
        await sandboxes.stop(second)
    assert not list((visible_path / "bare").glob("lib/*/site-packages/*"))


async def test_an_image_with_only_python_works_with_no_index_anywhere(sandboxes, monkeypatch):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the host's own packages fit the image only on Python 3.11")
    use_engine("docker", monkeypatch)
    first = await sandboxes.start("docker", image=PYTHON_IMAGE, network=False)
    assert await first.run("import IPython; print(IPython.__version__)") == importlib.metadata.version(
        "ipython"
    )
    assert await first.run("open(IPython.__file__, 'a')") == "OSError"
    assert (await first.shell("pip --version")).startswith("pip ")

    sandboxes.host_index.add("tiny", "1.0")
    assert await first.follow([{"name": "tiny", "version": "1.0"}]) == []
    assert await first.run("import tiny") == ""
    assert not installs(await sandboxes.start("docker", image=PYTHON_IMAGE, network=False))


async def test_python_is_chosen_by_version_or_path(sandboxes, tmp_path, monkeypatch):
    need_program("bwrap")
    oldest, for_agent = need_python("3.10"), bare_python(sys.executable, tmp_path / "bare")
    with Sshd(path=os.pathsep.join([*map(os.path.dirname, (for_agent, oldest)), "/bin"])) as host:
        remote = await sandboxes.start(host.target, python="3.10")
        assert await remote.run("import sys; print(sys.version_info[:2])") == "(3, 10)"
        await sandboxes.stop(remote)
        with pytest.raises(NotFoundError, match="no Python at /nowhere/python"):
            await sandboxes.start(host.target, python="/nowhere/python")

    local = await sandboxes.start("bubblewrap", python=oldest)
    local.index.add("tiny", "1.0")
    assert await local.follow([{"name": "tiny", "version": "1.0"}]) == []
    assert await local.run("import sys, tiny; print(sys.version_info[:2])") == "(3, 10)"

    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("UV_OFFLINE", "1")
    for python, error, words in [
        ("3.99", NotFoundError, "Python 3.99 is not installed"),
        ("3.8", UsageError, "3.10 or newer"),
        ("/bin/true", UsageError, "does not run as a recent Python"),
    ]:
        with pytest.raises(error, match=words):
            await Layers(Target("subprocess", python=python), tmp_path).host_interpreter()


async def test_the_host_neither_runs_nor_obeys_an_environment_in_the_workspace(tmp_path):
    workspace, outside = tmp_path / "workspace", tmp_path / "outside"
    outside.mkdir()
    python = bare_python(sys.executable, workspace / "env")
    site = next(workspace.glob("env/lib/*/site-packages"))
    (site / "planted.pth").write_text(f"{outside}\nimport os; os.mkdir({str(tmp_path / 'ran')!r})\n")

    chosen, shown = await Layers(Target("bubblewrap", python="env/bin/python"), workspace).host_interpreter()
    assert chosen == python and workspace / "env" in shown
    assert outside not in shown and not (tmp_path / "ran").exists()


async def test_only_the_code_of_an_editable_project_is_shown(tmp_path):
    project = tmp_path / "project"
    (project / "code").mkdir(parents=True)
    for name in ("pyproject.toml", ".env", "code/__init__.py"):
        (project / name).touch()
    python = bare_python(sys.executable, tmp_path / "env")
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("project.pth").write_text(f"{project}\n")

    _, shown = await Layers(Target("bubblewrap", python=python), tmp_path / "work").host_interpreter()
    assert [path for path in shown if path.is_relative_to(project)] == [project / "code"]


async def test_uv_and_bubblewrap_follow_the_mirror_in_pips_settings(sandboxes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    mirror = sandboxes.new_index()
    mirror.add("tiny", "1.0")
    mirror.use_in(tmp_path)
    installer = Installer(sys.executable, {"HOME": str(tmp_path)}, uv_program())
    assert [found.version for found in await installer.fetch(["tiny"], str(tmp_path / "prefix"))] == ["1.0"]

    with_login = mirror.url.replace("//", "//me:secret@")
    (tmp_path / "pip.conf").write_text(
        f"[global]\nindex-url = {mirror.url}\nextra-index-url = {with_login}\n"
    )
    shared = pip_settings.mirrors({"PIP_CONFIG_FILE": str(tmp_path / "pip.conf")})
    assert shared["PIP_INDEX_URL"] == mirror.url and "secret" not in str(shared)


@pytest.mark.parametrize("change", [{"machine": "../x"}, {"version": "3.12.1 --index"}, {"libc": None}])
def test_a_garbled_description_of_an_interpreter_is_refused(change):
    facts = {"version": "3.12.1", "implementation": "cpython", "threads": "", "system": "linux"}
    facts |= {"machine": "x86_64", "libc": "glibc2.36"}
    assert Platform.of(facts).minor == "3.12"
    with pytest.raises(SandboxError, match="makes no sense"):
        Platform.of(facts | change)


def test_a_machine_drops_old_and_surplus_layers_but_none_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MAX_LAYER_BYTES", 250)
    for name, days in {"new": 1, "fits": 10, "surplus": 20, "held": 200, "old": 100}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "package").write_bytes(bytes(0 if name == "old" else 100))
        if name == "held":
            retention.hold(str(tmp_path / name))
        os.utime(tmp_path / name, (time.time() - days * 24 * 3600,) * 2)
    assert retention.trim(str(tmp_path), dry_run=True) == 300 and (tmp_path / "old").exists()
    assert retention.trim(str(tmp_path)) == 300
    assert sorted(os.listdir(tmp_path)) == ["fits", "held", "new"]


def test_an_environment_sees_the_one_that_its_path_file_chains(tmp_path):
    python = bare_python(sys.executable, tmp_path / "over")
    (site,) = tmp_path.glob("over/lib/*/site-packages")
    beneath = sysconfig.get_path("purelib")
    (site / "overlay.pth").write_text(f"import site; site.addsitedir({beneath!r})")
    facts = probe(python, os.environ)
    assert facts["sites"][-1] == beneath and "ipykernel" in facts["has"]
