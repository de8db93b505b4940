import contextlib
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fabric_kernel.config.folders import find_root
from fabric_kernel.config.options import OPTIONS
from fabric_kernel.config.profiles import PROFILES, template
from fabric_kernel.config.project import Project
from fabric_kernel.config.settings import SETTING_PARSERS, Settings
from fabric_kernel.config.target import EnvVar, Mount, Target
from fabric_kernel.errors import ConfigError, UsageError

CLEAN = "provider: local\nimage: python:3.12\nenv: COLOR=#fff\nnetwork: false\nkeep-running: 1h\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\t# it's a 'note'\n\n"),
        CLEAN.replace(": ", "\t:\t"),
        CLEAN.replace(": ", ":\xa0"),
        CLEAN.replace(": ", ': "').replace("\n", '" # note\n'),
        CLEAN.replace(": ", ": “").replace("\n", "”\n"),
        "image: old\n  PROVIDER: Local\nImage:python:3.12\nEnv: COLOR = '#fff'\n"
        "Network: FALSE\nKeep_Running: 60m",
    ],
)
def test_untidy_files_read_like_the_clean_one(load, content):
    assert load(content).starting_target() == Target(
        "local", image="python:3.12", env=(EnvVar("COLOR", "#fff"),), network=False, keep_running=3600
    )


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("A=http://x/#top", "http://x/#top"),
        ('A="x # y" # note', "x # y"),
        ("A=it's # Ann's note", "it's"),
        ('A={"k": "v"}', '{"k": "v"}'),
        ("A=b=c", "b=c"),
        ("A=", ""),
        ("A=$HOME", "$HOME"),
    ],
)
def test_values_stay_as_typed(load, typed, value):
    assert load(f"env: {typed}").resolve("local").env == (EnvVar("A", value),)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("imgae: x", "Did you mean 'image'"),
        ("image: # later", "has no value"),
        ("image = x", "key: value"),
        ("setup: \x1b[31mmake", "control character"),
        ("profile: pyhton", "Did you mean 'python'"),
        ("network: flase", "Did you mean 'false'"),
        ("  - A=1", "for a list repeat the key"),
        ("ram: 4G", "Did you mean 'memory'"),
        ("gpu: true", "names no GPU"),
        ("target: gpu: e2b", "needs a name and a provider"),
        ("cpus: 1,5", "not a number"),
        ("idle-stop: soon", "not a duration"),
        ("target: gpu", "needs a name and a provider"),
        ("target: gpu e2b --cpu 2", "Did you mean '--cpus'"),
        ("target: local e2b", "another name"),
        ("provider: e3b", "no e3b"),
        ("target: gpu e3b", "no e3b"),
    ],
)
def test_errors_name_the_file_the_line_and_a_fix(load, root, line, message):
    def check_provider(name):
        if name != "e2b":
            raise UsageError(f"There is no {name}.")

    with pytest.raises(ConfigError, match=message) as caught:
        load(f"# first\r\n\r\n{line}\r\n", check_provider=check_provider)
    assert str(caught.value).startswith(f"{root / '.fabric'}, line 3: ")
    assert find_root(root / "sub") == root


def test_the_workspace_is_the_files_folder_else_the_repository_else_the_notebooks(root):
    folder = root / "a" / "b"
    (folder / ".fabric").mkdir(parents=True)
    assert Project.find(folder).root == folder
    (root / ".git").mkdir()
    assert (Project.find(folder).root, Project.find(folder).file) == (root, None)
    (root / "a" / ".fabric").write_text("mount: ./data:/data")
    project = Project.find(folder)
    assert (project.folder, project.root) == (folder, root / "a")
    sources = [mount.source for mount in project.resolve("local", [("mount", "more:/more")]).mount]
    assert sources == [str(root / "a" / "data"), str(folder / "more")]


def test_no_break_spaces_separate_words(load):
    target = load("provider: docker\xa0--cpus\xa02\nsetup: pip\xa0install\xa0numpy").starting_target()
    assert target == Target("docker", cpus=2, setup=("pip install numpy",))


def test_other_ways_to_say_it_mean_the_same(load, root):
    target = load("---\nmount: ./data:readonly\ngpu: none").starting_target()
    assert target == Target("local", mount=(Mount(str(root / "data"), "/workspace/data", read_only=True),))


def test_the_file_extends_its_profile(load, root):
    (root / "src").mkdir()
    source = Mount(str(root / "src"), "/workspace/src", read_only=True)
    assert load("profile: python").starting_target() == Target("local", image="python:3.12", mount=(source,))
    target = load(
        "image: alpine\nprofile: node\nmount: ./src:/workspace/src:ro\nmount: d:/d"
    ).starting_target()
    assert (target.image, target.mount) == ("alpine:latest", (source, Mount(str(root / "d"), "/d")))


@pytest.mark.parametrize(
    ("provider", "image"), [("local", "node:22"), ("daytona", "node:22"), ("exe", "node:22"), ("e2b", None)]
)
def test_files_of_the_typescript_fabric_load(load, root, provider, image):
    (root / "package.json").touch()
    project = load(
        f"# Project\nprofile: node\nprovider: {provider}\ncpus: 4\nmemory: 2g\nenv: NODE_ENV=test\n"
    )
    project.allow()
    target = project.starting_target()
    assert (target.provider, target.image, target.cpus, target.memory) == (provider, image, 4, 2**31)
    assert bool(target.mount) == (provider == "local")


def test_only_env_and_network_hold_on_other_targets(load):
    project = load(
        "provider: ssh://a\npython: 3.11\nenv: A=1\nenv: B=1\nnetwork: true\n"
        "target: GPU ssh://b --env B=2 --cpus 8"
    )
    project.allow()
    env = (EnvVar("A", "1"), EnvVar("B", "1"))
    assert project.resolve("ssh://a") == Target("ssh", "a", python="3.11", env=env, network=True)
    assert project.resolve("e2b") == Target("e2b", env=env, network=True)
    assert project.target_names == ["gpu"]
    assert project.resolve("gpu", [("env", "A=3"), ("cpus", "2")]) == Target(
        "ssh", "b", cpus=2, env=(EnvVar("A", "3"), EnvVar("B", "2")), network=True
    )


def test_a_file_without_a_provider_holds_on_any_local_engine_that_can_honour_it(load):
    assert load("image: alpine").resolve("podman").image == "alpine:latest"
    assert load("image: alpine").resolve("bubblewrap") == Target("bubblewrap")
    assert load("setup: make").resolve("bubblewrap").setup == ("make",)
    assert load("setup: make").resolve("subprocess") == Target("subprocess")


def test_the_starting_target(load, root, monkeypatch):
    assert Project.find(root).starting_target() is None
    assert load("env: A=1\nautosave: off").starting_target() is None
    assert load("network: false").starting_target() == Target("local", network=False)
    project = load("provider: big\ntarget: big docker --cpus 8\ntarget: small podman --cpus 1")
    assert project.starting_target() == Target("docker", cpus=8)
    monkeypatch.setenv("FABRIC_PROVIDER", "small --memory 1G")
    assert project.starting_target() == Target("podman", cpus=1, memory=2**30)
    monkeypatch.setenv("FABRIC_PROVIDER", "docker --cpus many")
    with pytest.raises(ConfigError, match="FABRIC_PROVIDER: --cpus"):
        project.starting_target()


def test_describe_shows_an_unconfirmed_file_without_forwarded_values(load, root, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    shown = load("image: node\nmount: d:/d:ro\nenv: A=1\nenv: HF_TOKEN\nnetwork: false").describe()
    expected = {
        "provider": "local",
        "image": "node:22",
        "mounts": [{"source": str(root / "d"), "destination": "/d", "read_only": True}],
        "env": {"A": "1", "HF_TOKEN": None},
        "network": False,
        "unconfirmed": ["forwards HF_TOKEN"],
    }
    assert {key: shown[key] for key in expected} == expected
    assert "hunter2" not in json.dumps(shown)


def test_settings_come_from_the_file_then_the_environment(load, monkeypatch):
    monkeypatch.setenv("FABRIC_LEASE", "10s")
    monkeypatch.setenv("FABRIC_ALLOW_HOME", "true")
    project = load("idle-stop: off\nlease: 1h\nmax_workspace_files: 60,000\nLarge File: 1 GB")
    assert project.settings == Settings(idle_stop=None, lease=10, max_workspace_files=60000, large_file=10**9)
    assert Settings.from_environment() == Settings(lease=10)
    monkeypatch.setenv("FABRIC_AUTOSAVE", "maybe")
    with pytest.raises(ConfigError, match="FABRIC_AUTOSAVE"):
        Settings.from_environment()


@pytest.mark.parametrize("profile", [None, *PROFILES])
def test_a_new_file_needs_no_confirming_and_its_examples_are_valid(load, profile):
    project = load(template(profile))
    assert (project.unconfirmed, project.describe()["profile"]) == ([], profile)
    examples = [line.removeprefix("# ") for line in template(profile).splitlines() if ": " in line]
    assert load("\n".join(examples)).target_names == ["gpu"]


KEYS = st.sampled_from(
    ["profile", "provider", "target", *(option.field for option in OPTIONS), *SETTING_PARSERS]
)
PIECES = st.sampled_from(
    [*" \t:#='\"\\/.,-~[]@é²", "ssh://", "local", "a ", "--cpus ", "--mount ", "1", "9" * 400, "h", "G", "ro"]
)
VALUES = st.lists(PIECES, max_size=8).map("".join) | st.text(max_size=8)
FILES = st.lists(st.builds("{}: {}".format, KEYS, VALUES), max_size=3).map("\n".join) | st.binary(max_size=40)


@settings(
    max_examples=500, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(FILES)
def test_any_content_either_works_or_raises_config_error(load, content):
    project = None
    with contextlib.suppress(ConfigError):
        project = load(content)
    if project:
        project.allow()
        assert project.unconfirmed == []
        target = project.starting_target()
        assert json.loads(json.dumps(project.describe()))["provider"] == (target and target.label)


def test_stay_patterns_add_up(load):
    assert load("stay: runs/\nstay: !runs/best.pt\n").settings.stay == ("runs/", "!runs/best.pt")
