import dataclasses
import shlex
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from fabric_kernel.config import images
from fabric_kernel.config.options import OPTIONS, make_target, options_from_python, split_target, target_words
from fabric_kernel.config.quantities import parse_duration, parse_size
from fabric_kernel.config.target import DataLink, EnvVar, Mount, Target
from fabric_kernel.errors import UsageError


def from_line(line, base):
    return make_target(*split_target(line), base)


def test_a_target_with_every_option_survives_being_shown_as_a_command(root):
    target = from_line(
        "ssh://me@[::1]:2222 --image a/b:1 --python 3.12 --cpus 0.5 --memory 1.5GB --gpu A100 --ttl 1h30m "
        "--secret KEY@a.example,b.example:8443 --proxy "
        "--keep-running=2.5 --network a.example,10.0.0.0/8 --env 'A=x y ' --env TOKEN --mount './d a:/d:ro' "
        "--link /scratch/x:data --setup 'echo \"é\"' --name box --identity key --ssh-config conf "
        "--dir churn --kernel vmlinux --rootfs root.ext4 "
        "--requirements uv.lock --home /scratch/me --queue gpu --account lab --slurm '--qos=short -C ib' "
        "--exec 'srun -n 1' --context c --namespace n --pod p --pod-template pod.yaml --cloud",
        root,
    )
    assert {option.field for option in OPTIONS} == set(target.given_options())
    assert None not in dataclasses.astuple(target)
    assert (target.address, target.memory, target.ttl) == ("me@[::1]:2222", 1536 * 2**20, 5400)
    assert target.env == (EnvVar("A", "x y "), EnvVar("TOKEN"))
    assert target.identity == str(root / "key")
    assert from_line(shlex.join(target_words(target)), Path("/elsewhere")) == target


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ssh://-oProxyCommand=x", "not an SSH address"),
        ("ssh://me@-host", "not an SSH address"),
        ("ssh://-me@host", "not an SSH address"),
        ("ssh://host:99999", "not an SSH address"),
        ("ssh://::1", "brackets"),
        ("ssh", "not an SSH address"),
        ("ssh://me:hunter2@host", "password"),
        ("me@host", "ssh://user@host"),
        ("docker://ubuntu", "Only ssh://"),
        ("docker --imgae x", "Did you mean '--image'"),
        ("docker --image", "--image: The value is empty"),
        ("docker --image=--privileged", "starts with '-'"),
        ("docker --network flase", "Did you mean 'false'"),
        ("docker --cpus nan", "--cpus: 'nan' is not a number"),
        ("docker --memory 512", "Give a unit"),
        ("docker --ttl 5parsecs", "not a duration"),
        ("docker --ttl 0", "above zero"),
        ("docker --env '1 A=hunter2'", "NAME=VALUE"),
        ("docker --mount a:/b:z", "SRC:DST:ro"),
        ("docker --mount a:/", "root"),
        ("e2b --link /a:../b", "not inside the workspace"),
        ("command --exec 'srun", "quote"),
        ("docker --setup pip install", "Put quotes"),
    ],
)
def test_a_bad_target_names_cause_and_fix(root, line, message):
    with pytest.raises(UsageError, match=message) as caught:
        from_line(line, root)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "destination", "read_only"),
    [
        ("./data:/data", "/data", False),
        ("data:/data/:RO", "/data", True),
        ("./data", "/workspace/data", False),
        ("./data:ro", "/workspace/data", True),
        ("./data:input:rw", "/workspace/input", False),
    ],
)
def test_mount_forms(root, text, destination, read_only):
    expected = Mount(str(root / "data"), destination, read_only)
    assert make_target("local", [("mount", text)], root).mount == (expected,)


def test_a_python_path_is_this_computers_only_where_cells_use_its_interpreters(root):
    assert from_line("subprocess --python .venv/bin/python", root).python == str(root / ".venv/bin/python")
    assert from_line("ssh://lab --python '~/env/bin/python'", root).python == "~/env/bin/python"
    assert from_line("subprocess --python 3.12", root).python == "3.12"


def test_aliases_resolve_except_where_an_image_is_a_template(root, monkeypatch):
    assert from_line("docker --image node", root).image == "node:22"
    assert from_line("docker --image ghcr.io/a/node", root).image == "ghcr.io/a/node"
    assert from_line("e2b --image node", root).image == "node"
    assert images.default_image() == f"python:3.{sys.version_info.minor}"
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert images.resolve_image("omarchy") == "lopsided/archlinux:latest"


def test_python_keywords(root):
    options = options_from_python(
        cpus=2,
        memory=2**30,
        ttl=timedelta(minutes=5),
        network=["example.org"],
        env={"A": 1, "B": None},
        mounts=[(root / "a", "/a", "ro"), Mount("/b", "/b")],
        link={"/s": "s"},
        setup="make",
        gpu=None,
        identity=Path("key"),
        exec=["my tool", "-i"],
        cloud=False,
    )
    assert make_target("docker", options, root) == Target(
        "docker",
        cpus=2,
        memory=2**30,
        ttl=300,
        network=("example.org",),
        env=(EnvVar("A", "1"), EnvVar("B")),
        mount=(Mount(str(root / "a"), "/a", True), Mount("/b", "/b")),
        link=(DataLink("/s", "s"),),
        setup=("make",),
        identity=str(root / "key"),
        exec="'my tool' -i",
    )
    for nothing in (False, []):
        assert make_target("docker", options_from_python(network=nothing), root).network is False


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cpu": 2}, "Did you mean 'cpus'"),
        ({"timeout": 60}, "Did you mean 'ttl'"),
        ({"python": 3.10}, "Pass a string"),
        ({"image": []}, "type list"),
        ({"image": False}, "type bool"),
        ({"env": {"A=B": 1}}, "names without"),
    ],
)
def test_bad_python_keywords(keywords, message):
    with pytest.raises(UsageError, match=message):
        options_from_python(**keywords)


def test_quantities():
    sizes = {"2G": 2**31, "512MiB": 2**29, "512Mi": 2**29, "4GB": 4 * 10**9, "1.5 kb": 1500, "7": 7}
    assert {text: parse_size(text) for text in sizes} == sizes
    durations = {"90": 90, "30 min": 1800, "1H 30m": 5400, "2 days": 172800, "250ms": 0.25}
    assert {text: parse_duration(text) for text in durations} == durations
