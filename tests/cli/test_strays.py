"""`list` and `gc`, against the E2B stand-in and local sandboxes."""

import os
import shutil

from fabric_kernel import Sandbox
from fabric_kernel.config.target import Target
from fabric_kernel.packages import Layers
from fabric_kernel.providers.contract import ID_TAG, OWNER_TAG
from fabric_kernel.sandbox.lifetime.record import read_record
from fabric_kernel.sandbox.scratch import new_scratch
from fabric_kernel.workspace import memory
from tests.support.standins.e2b import E2BStandIn


def statuses(fabric):
    return {each["id"]: each["status"] for each in fabric.json("list")["sandboxes"]}


def test_gc_removes_strays_of_ours_and_nothing_else(fabric, fabric_home, monkeypatch):
    with E2BStandIn().running(monkeypatch) as service, Sandbox.create("subprocess") as in_use:
        assert statuses(fabric) == {in_use.id: "running"} and not service.calls

        service.plan_hours = 24
        lost, expired = (fabric("create", "e2b").strip() for _ in range(2))
        assert "for 1 h" in fabric.stderr
        ours, deleted = service.live
        assert ours.expires - ours.started > 3600
        assert fabric.json("detach", "2h", "--id", lost)["status"] == "paused"
        assert fabric("exec", "--id", lost, "echo awake") == "awake\n"
        assert ours.expires - ours.started > 7000
        shutil.rmtree(read_record(lost).home)
        kept, orphan = (fabric("create", "subprocess").strip() for _ in range(2))
        read_record(orphan).update(kept=False, guard="one that died")
        service._on_each_box(lambda sandbox: sandbox is deleted and sandbox.end())
        theirs = service.new_box(ours.request, {ID_TAG: "fab-00000000", OWNER_TAG: "a-teammate"})
        theirs.expires = ours.expires
        old, young = new_scratch(), new_scratch()
        os.utime(old, (0, 0))

        staying = {in_use.id: "running", kept: "running"}
        assert statuses(fabric) == staying | {lost: "stray", orphan: "stray", expired: "gone"}
        assert fabric.json("gc", "--dry-run")["folders"] == [str(old)] and old.exists()
        assert set(fabric.json("gc")["removed"]) == {lost, orphan, expired}
        assert statuses(fabric) == staying
        assert service.live == [theirs] and young.exists() and not old.exists()
        assert in_use.exec("echo alive").stdout == "alive\n"

        monkeypatch.setenv("E2B_API_KEY", "e2b_" + "f" * 40)
        listing = fabric("list")
        assert kept in listing and "e2b could not be asked" in listing


def test_gc_removes_the_caches_of_deleted_workspaces_only(fabric, fabric_home, tmp_path):
    layers = {}
    for name in ("deleted", "there", "unmounted"):
        (root := tmp_path / name / "project").mkdir(parents=True)
        layers[name] = Layers(Target("subprocess"), root).writable
        memory.remember(root, "topic", {"name": name})
    note = layers["unmounted"].with_suffix(".json")
    note.write_text(note.read_text().replace('"device": ', '"device": 1'))
    (unknown := layers["there"].with_name("unknown")).mkdir()
    shutil.rmtree(tmp_path / "deleted")
    shutil.rmtree(tmp_path / "unmounted")

    assert fabric.json("gc", "--dry-run")["folders"] == [str(layers["deleted"])]
    assert layers["deleted"].exists()
    fabric("gc")
    assert [name for name, layer in layers.items() if layer.exists()] == ["there", "unmounted"]
    assert unknown.exists() and not layers["deleted"].with_suffix(".json").exists()
    remembered = [memory.recall(tmp_path / name / "project", "topic") for name in ("deleted", "there")]
    assert remembered == [{}, {"name": "there"}]
