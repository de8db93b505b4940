import shutil

import pytest

from fabric_kernel.config.project import Project
from fabric_kernel.config.target import EnvVar, Target
from fabric_kernel.errors import NotFoundError, TrustError


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("provider: subprocess", "runs cells on subprocess"),
        ("provider: e2b", "runs cells on e2b"),
        ("provider: local\ncpus: 1\ntarget: gpu ssh://lab", "runs cells on ssh://lab"),
        ("provider: command --exec 'srun -n1'", "runs 'srun -n1'"),
        ("provider: local\nenv: HF_TOKEN", "forwards HF_TOKEN"),
        ("mount: ../other:/other:ro", "outside the workspace"),
        ("mount: .git/hooks:/hooks", "protected files"),
        ("mount: .fabric:/config", "protected files"),
        ("mount: .:/again", "protected files"),
        ("python: ./tool", "tool on this computer"),
        ("image: docker-archive:/elsewhere.tar", "reads the image"),
        ("identity: key", "reads"),
        ("provider: local\nallow_home: true", "opens the home folder"),
        # A named target that overrides an option must not hide it: other targets still get it.
        ("provider: a\ntarget: a local --env TOKEN=x\nenv: TOKEN", "forwards TOKEN"),
        ("provider: a\ntarget: a local --mount d:/d\nmount: ..:/d", "outside the workspace"),
        ("provider: a\ntarget: a local --image x\npython: ./tool", "tool on this computer"),
    ],
)
def test_what_reaches_outside_waits_for_allow(load, root, content, reason):
    project = load(content)
    assert any(reason in phrase for phrase in project.unconfirmed)
    with pytest.raises(TrustError, match=f"{reason}.*`%fabric allow` or `fabric allow`"):
        project.starting_target()
    project.allow()
    assert Project.find(root).unconfirmed == []
    assert Project.find(root).starting_target() is not None


@pytest.mark.parametrize(
    "content",
    [
        "provider: docker\nmount: ./data:/data\nenv: PYTHONPATH=src\nsetup: make\npython: /usr/bin/python3",
        "profile: minimal",
        "mount: .:/workspace\nmount: .git:/history:ro\npython: 3.12",
        "provider: local\ntarget: big podman --memory 8G",
    ],
)
def test_what_stays_inside_is_obeyed_at_once(load, content):
    project = load(content)
    assert project.unconfirmed == []
    assert project.starting_target() is not None


def test_confirmation_is_for_this_content_at_this_path(load, root, fabric_home):
    load("provider: e2b").allow()
    assert Project.find(shutil.copytree(root, root.with_name("copy"))).unconfirmed == ["runs cells on e2b"]
    assert load("provider: e2b\nsetup: make").unconfirmed == ["runs cells on e2b"]
    assert load("provider: e2b").unconfirmed == []
    (record,) = (fabric_home / "allowed").iterdir()
    record.write_text("[")
    assert load("provider: e2b").unconfirmed == ["runs cells on e2b"]


def test_allow_confirms_what_was_read_not_what_was_written_since(load, root):
    seen = load("provider: e2b")
    changed = load("provider: e2b\nsetup: make")
    seen.allow()
    assert changed.unconfirmed == ["runs cells on e2b"]


def test_an_unconfirmed_file_has_no_say_but_blocks_nothing_else(load, monkeypatch):
    monkeypatch.setenv("FABRIC_PROVIDER", "subprocess")
    project = load("provider: e2b\ncpus: 8\nautosave: false\nallow_home: true\ntarget: big docker")
    assert project.starting_target() == Target("subprocess")
    assert (project.settings.autosave, project.settings.allow_home) == (True, False)
    for name in ("e2b", "big"):
        with pytest.raises(TrustError):
            project.resolve(name)
    project.allow()
    assert (project.settings.autosave, project.settings.allow_home) == (False, True)
    with pytest.raises(TrustError, match="forwards TOKEN"):
        load("env: TOKEN").starting_target()


@pytest.mark.parametrize("content", ["mount: ./src:/src:ro\nenv: TOKEN", "profile: python\nenv: TOKEN"])
def test_a_link_made_after_allow_asks_again(load, root, content):
    project = load(content)
    project.allow()
    (root.parent / "private").mkdir()
    (root / "src").symlink_to(root.parent / "private")
    with pytest.raises(TrustError, match="private, which is outside"):
        project.starting_target()


def test_an_ssh_config_in_the_workspace_is_part_of_what_was_confirmed(load, root):
    (root / "ssh.conf").write_text("Host lab\n")
    project = load("provider: ssh://lab\nssh-config: ssh.conf")
    project.allow()
    assert project.unconfirmed == []
    (root / "ssh.conf").write_text("Host lab\n  ProxyCommand true\n")
    with pytest.raises(TrustError):
        project.starting_target()


@pytest.mark.parametrize("name", ["LD_PRELOAD", "PYTHONPATH", "PATH", "BASH_ENV", "pip_index_url"])
def test_variables_that_load_code_need_allow_only_outside_a_local_sandbox(load, name):
    project = load(f"env: {name}=x")
    assert project.resolve("bubblewrap").env == (EnvVar(name, "x"),)
    with pytest.raises(TrustError, match=f"sets {name}"):
        project.resolve("subprocess")
    project.allow()
    assert project.resolve("subprocess").env == (EnvVar(name, "x"),)


def test_ordinary_variables_hold_everywhere_unasked(load):
    assert len(load("env: MODE=dev\nenv: PYTHONUNBUFFERED=1").resolve("subprocess").env) == 2


def test_even_an_empty_file_may_not_shadow_another_or_widen_a_repository(load, root):
    load("network: false")
    for folder, made, reason in (("inner", ".fabric", "shadows"), ("repository", ".git", "widens")):
        (root / folder).mkdir()
        (root / folder / made).touch()
        project = Project.find(root / folder)
        with pytest.raises(TrustError, match=reason):
            project.resolve("local")
        project.allow()
        assert project.resolve("local").provider == "local"


def test_mounts_do_not_open_the_home_folder_or_fabrics_own(load, root, monkeypatch):
    monkeypatch.setenv("FABRIC_HOME", str(root / "state"))
    assert "Fabric's own data" in load("mount: state/allowed:/x").unconfirmed[0]
    monkeypatch.setenv("HOME", str(root))
    assert "from the home folder" in load("mount: .ssh:/x:ro").unconfirmed[0]
    assert "from the home folder" in load("profile: minimal").unconfirmed[0]


def test_allow_without_a_file_says_how_to_make_one(root):
    with pytest.raises(NotFoundError, match="fabric init"):
        Project.find(root).allow()


@pytest.mark.parametrize(
    "line",
    [
        "secret: KEY@a.org",
        "proxy: true",
        "network: a.org",
        "network: host",
        "env: DB=pg://me@localhost:5432/x",
    ],
)
def test_a_way_out_through_this_computer_needs_confirming(load, line):
    project = load(line)
    with pytest.raises(TrustError):
        project.resolve("bubblewrap")
    project.allow()
    assert project.resolve("bubblewrap").given_options()
