import json
import random

import pytest
from packaging.version import Version

from fabric_kernel.common.packages import blocks
from fabric_kernel.common.packages.archive import Member
from fabric_kernel.common.packages.installer import fetched_into
from fabric_kernel.config.target import Target
from fabric_kernel.errors import SandboxError
from fabric_kernel.migration.handoff import hand_off
from fabric_kernel.packages import host_catalog, host_packages
from fabric_kernel.packages.acquisition import by_nearness
from fabric_kernel.snapshots import Store
from tests.support.pythons import need_python
from tests.support.sshd import Sshd
from tests.support.wheelhouse import make_wheel

VERSIONS = "import {0}; print(*(m.__version__ for m in [{0}]))"


@pytest.fixture(params=["uv", "pip"])
async def target(request, sandboxes):
    if request.param == "uv":
        yield await sandboxes.start()
        return
    with Sshd(python=need_python("3.12")) as host:
        remote = await sandboxes.start(host.target)
        yield remote
        await sandboxes.stop(remote)


async def test_packages_arrive_at_the_same_version_else_the_nearest(sandboxes, target):
    source = await sandboxes.start()
    requires = ["dep>=1", "elsewhere; sys_platform == 'win32'", "unasked; extra == 'all'"]
    for index in (source.index, target.index):
        index.add("app", "1.0", requires=requires)
        index.add("dep", "1.0")
        index.add("tool", "1.0", {"tool.py": "def main(): print('tool ran')"}, scripts={"tool": "tool:main"})
    for name in ("drifted", "gone", "hosted"):
        source.index.add(name, "1.4.2")
    for version in ("1.0", "1.5.0", "1.5.3", "2.0"):
        target.index.add("drifted", version, requires=["newly-needed"])
    target.index.add("newly-needed", "3.0")
    target.index.add("dep", "2.0")
    sandboxes.host_index.add("hosted", "1.4.2")
    await source.install("app drifted gone hosted tool")

    wanted = await source.in_use("app", "IPython", "zmq", "fabric_kernel", "os")
    assert [entry["name"] for entry in wanted] == ["app", "dep", "drifted", "gone", "hosted", "tool"]
    nearest, lost = await target.follow(wanted)
    assert "drifted 1.4.2 is not available" in nearest and "1.5.0, the nearest" in nearest
    assert "gone 1.4.2 could not be installed" in lost
    assert (
        await target.run(VERSIONS.format("app, dep, drifted, newly_needed, hosted"))
        == "1.0 1.0 1.5.0 3.0 1.4.2"
    )
    assert await target.shell("tool") == "tool ran"

    # Nothing is left to do, in either direction: the stand-in does not come back to replace the original.
    asked = len(target.index.asked + source.index.asked)
    assert await target.follow([entry for entry in wanted if entry["name"] != "gone"]) == []
    assert await source.follow([entry for entry in await target.in_use() if entry["name"] == "drifted"]) == []
    assert len(target.index.asked + source.index.asked) == asked


async def test_private_packages_are_copied_or_named_and_never_mistaken(sandboxes, tmp_path):
    source, target, third = [await sandboxes.start() for _ in range(3)]
    mine = {"Summary": "Our own"}
    pure = make_wheel(tmp_path, "from-file", "1.0", requires=["public"], about=mine)
    compiled = make_wheel(tmp_path, "compiled", "1.0", {"compiled.so": ""}, about=mine)
    source.index.add("from-our-index", "1.0", about=mine)
    source.index.add("bare", "1.0", about={})
    source.index.add("outbid", "1.0", about={})
    target.index.add("outbid", "99.0", about={})
    source.index.add("with-a-home", "1.0", about={"Home-page": "https://intranet.example"})
    for index in (source.index, target.index, third.index):
        index.add("public", "1.0")
    for index in (target.index, sandboxes.host_index):
        for name in ("from-file", "compiled", "from-our-index", "with-a-home", "bare"):
            files = {f"{name.replace('-', '_')}.py": "__version__ = 'namesake'"}
            index.add(name, "1.0", files, about={} if name == "bare" else None)
    await source.install(pure, compiled, "from-our-index with-a-home bare outbid")

    notices = "\n".join(await target.follow(await source.in_use()))
    assert "compiled 1.0 could not be installed: it is a private package with compiled code" in notices
    assert (
        "with-a-home 1.0 could not be installed: the package of that name on the index is another" in notices
    )
    copied = VERSIONS.format("from_file, from_our_index, bare, outbid, public")
    assert await target.run(copied) == "1.0 1.0 1.0 1.0 1.0"
    assert (
        await target.run("import compiled") == await target.run("import with_a_home") == "ModuleNotFoundError"
    )

    # A copy stays private, and can be copied on.
    await third.follow(await target.in_use())
    assert await third.run(copied) == "1.0 1.0 1.0 1.0 1.0"
    assert await source.follow(await third.in_use()) == []


async def install_editable(environment, name, folder, hook=None):
    """Leaves what `pip install -e` does, without a build backend."""
    files = {f"__editable___{name}_finder.py": hook} if hook else {f"_{name}.pth": f"{folder}\n"}
    await environment.install(make_wheel(environment.index.folder.parent, name, "0.1", files, about={}))
    site = await environment.shell("echo $VIRTUAL_ENV/lib/*/site-packages")
    with open(f"{site}/{name}-0.1.dist-info/direct_url.json", "w") as file:
        json.dump({"url": folder.as_uri(), "dir_info": {"editable": True}}, file)


async def test_editable_packages_follow_with_their_latest_code(sandboxes, tmp_path):
    source = await sandboxes.start(workspace="here")
    target = await sandboxes.start(workspace="there")
    code = {"far": tmp_path / "project", "hooked": tmp_path / "other", "near": tmp_path / "here" / "src"}
    for name, folder in code.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text("__version__ = 'first'")
        (folder / name / ".env").write_text("KEY=1")
        hook = (
            f"MAPPING: dict[str, str] = {{'hooked': {str(folder / name)!r}}}\n" if name == "hooked" else None
        )
        await install_editable(source, name, folder, hook)
    (tmp_path / "there" / "src").mkdir()
    (tmp_path / "there" / "src" / "near.py").write_text("__version__ = 'of-the-workspace'")

    before = await source.in_use()
    assert await source.in_use() == before
    assert len(await target.follow(before)) == 3
    assert await target.run(VERSIONS.format("far, hooked, near")) == "first first of-the-workspace"
    assert await target.shell("find $VIRTUAL_ENV -name .env") == ""

    (code["far"] / "far" / "__init__.py").write_text("__version__ = 'second!'")
    assert await target.follow(await source.in_use()) == ["far 0.1 was copied, as a private package."]
    assert await target.run(VERSIONS.format("far")) == "second!"
    assert await source.follow(before) == []


async def test_a_running_kernel_moves_to_the_new_version_or_says_why_not(sandboxes):
    sandbox = await sandboxes.start()
    for version in ("1.0", "2.0"):
        sandbox.index.add(
            "pure",
            version,
            {"pure/__init__.py": f"__version__ = {version!r}", f"pure/v{version[0]}/x.py": ""},
        )
        sandbox.index.add(
            "native", version, {"native/__init__.py": f"__version__ = {version!r}", "native/c.so": ""}
        )
    await sandbox.install("pure==1.0 native==1.0")
    assert await sandbox.run("import pure.v1.x\n" + VERSIONS.format("pure, native")) == "1.0 1.0"

    assert await sandbox.follow([{"name": name, "version": "2.0"} for name in ("pure", "native")]) == []
    assert sandbox.packages.stale == ["native 2.0"]
    assert await sandbox.run(VERSIONS.format("pure, native")) == "2.0 1.0"
    assert await sandbox.run("import pure.v1") == "ModuleNotFoundError"
    assert await sandbox.shell("uv pip uninstall -q pure; python -c 'import pure' 2>&1 | tail -1") == (
        "ModuleNotFoundError: No module named 'pure'"
    )


async def test_a_manifest_cannot_make_the_host_fetch_a_url_or_give_its_own_code(sandboxes):
    sandbox = await sandboxes.start(python=need_python("3.12"))
    elsewhere = sandboxes.new_index()
    url = elsewhere.url + elsewhere.add("linked", "1.0").name
    sandboxes.host_index.add("asks-for-a-url", "1.0", requires=[f"linked @ {url}"])
    (sandboxes.host_index.folder / "source_only-1.0.tar.gz").write_bytes(b"")
    wanted = [
        {"name": name, "version": "1.0"} for name in (url, f"linked @ {url}", "--index-url", "source-only")
    ]
    wanted += [{"name": "asks-for-a-url", "version": url}, {"name": "fabric-kernel"}, {"version": 1}, "text"]

    notices = "\n".join(await sandbox.follow(wanted))
    assert all(
        f"{name} could not be installed" in notices for name in ("source-only 1.0", "fabric-kernel", "linked")
    )
    assert elsewhere.asked == []
    assert not [path for path in sandboxes.host_index.asked if path.endswith(".tar.gz")]


async def test_extras_follow_and_builds_suit_the_machine(sandboxes, tmp_path):
    source = await sandboxes.start()
    with Sshd(python=need_python("3.12")) as host:
        (host.folder / "bin/nvidia-smi").touch(0o755)
        target = await sandboxes.start(host.target)
        for index in (source.index, target.index):
            index.add("tensors", "1.0+cpu", requires=["kit[blas]", "own==2.0+cpu"])
            index.add("own", "2.0+cpu")
            index.add("kit", "1.0", requires=["blas[Fast_Math]; extra == 'blas'", "unasked; extra == 'fft'"])
            index.add("blas", "1.0", requires=["simd; extra == 'fast-math'"])
            index.add("simd", "1.0")
            index.add("only-cpu", "1.0+cpu")
        target.index.add("tensors", "1.0", requires=["kit[blas]", "own==2.0+cpu"])
        target.index.add("own", "2.0+cu126")
        await source.install("tensors only-cpu")
        assert await target.shell("pip install -q own==2.0+cu126 kit 2>&1 | grep ERROR") == ""

        wanted = await source.in_use("own")
        assert [entry["name"] for entry in wanted] == ["blas", "kit", "only-cpu", "own", "simd", "tensors"]
        [refusal] = await target.follow(wanted)
        assert refusal.startswith("only-cpu 1.0+cpu could not be installed: no package index has a GPU build")
        assert await target.run(VERSIONS.format("tensors, own, blas, simd")) == "1.0 2.0+cu126 1.0 1.0"
        await sandboxes.stop(target)


@pytest.mark.parametrize("coding", [blocks.PLAIN, blocks.DEFLATE, blocks.XZ])
def test_files_come_out_of_blocks_whole(coding, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 100)
    draw = random.Random(1)
    files = {f"f{size}/x": draw.randbytes(size) for size in (100, 0, 1, 99, 250, 37)}
    members = [Member(name, data, len(data), executable=len(data) == 250) for name, data in files.items()]
    for content in blocks.cut(members):
        blocks.write(blocks.encode(content, coding), str(tmp_path))
    assert {name: (tmp_path / name).read_bytes() for name in files} == files
    assert [name for name in files if (tmp_path / name).stat().st_mode & 0o100] == ["f250/x"]


def test_a_download_cannot_claim_files_outside_its_folder(tmp_path):
    info = tmp_path / "prefix/lib/python3.12/site-packages/greedy-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "RECORD").write_text("a.py,,\n../../../bin/b,,\n../../../../c,,\n/d,,\nx/../../../../../e,,\n")
    [found] = fetched_into(str(tmp_path / "prefix"))
    assert [file.name for file in found.files()] == ["a.py", "../../../bin/b"]


def test_the_host_lists_its_own_packages():
    entries = {entry["name"]: entry for entry in host_packages(["pytest", "IPython", "sys"], Store())}
    assert entries["pytest"]["version"] == pytest.__version__ and entries["pluggy"]["dependency"]
    assert "ipython" not in entries
    modules = {entry["name"]: entry["modules"] for entry in host_catalog()["packages"]}
    assert "zmq" in modules["pyzmq"] and "fabric-kernel" not in modules


@pytest.mark.parametrize(
    ("wanted", "offered", "nearest"),
    [
        ("1.26.4", "1.24.0 1.26.0 2.0.0", "1.26.0"),
        ("1.26.4", "2.3.0 2.1.3 2.1.0", "2.1.0"),
        ("2.3.1", "1.26.4 2.2.0 2.2.6", "2.2.6"),
        ("2.1.0+cpu", "2.1.1 2.1.0", "2.1.0"),
        ("1.4", "1.3 1.5 1.4.1rc1 junk", "1.5"),
    ],
)
def test_nearest_version(wanted, offered, nearest):
    assert by_nearness(offered.split(), Version(wanted))[0] == nearest


async def test_a_handoff_stays_if_a_variable_needs_a_package_that_cannot_be_had(sandboxes):
    source = await sandboxes.start("bubblewrap")
    source.index.add("gone", "1.0")
    await source.install("gone")
    await source.run("import gone; total = 3")
    target = Target("subprocess", env=sandboxes.new_index().options)
    with pytest.raises(SandboxError, match=r"gone 1\.0 could not be installed: no package.*delete gone"):
        await hand_off(source.sandbox.session, source.sandbox, target, trust=True)
    assert await source.run("del gone; print(total)") == "3"
    arrival = await hand_off(source.sandbox.session, source.sandbox, target, trust=True)
    await arrival.sandbox.discard()
    assert arrival.moved.carried == ["total"] and "gone 1.0 could not" in arrival.moved.notices[0]
