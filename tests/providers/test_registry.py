import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from fabric_kernel.errors import UsageError
from fabric_kernel.providers.elsewhere import ANSWERS
from fabric_kernel.providers.registry import load_provider, provider_names

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLE = DOCS / "examples" / "plugin"
SDKS = {"e2b", "e2b_code_interpreter", "daytona", "modal", "vercel", "boxd", "grpc", "httpx", "asyncssh"}
SDKS |= {"azure.core", "islo", "aiohttp"}

SURVEY = """
import json, pathlib, sys
from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.target import Target
from fabric_kernel.errors import UnavailableError
from fabric_kernel.providers import Host
from fabric_kernel.providers.registry import load_provider, provider_names
from fabric_kernel.reporter import Reporter

loaded, broken, connections = {}, {}, []
sys.addaudithook(lambda event, _: event == "socket.connect" and connections.append(event))
for name in provider_names():
    try:
        kind = load_provider(name)
    except UnavailableError as error:
        broken[name] = str(error)
    else:
        kind(Target(name), Host("owner", Secrets(pathlib.Path()), Reporter())).why_unusable()
        loaded[name] = kind.__module__
print(json.dumps({"loaded": loaded, "broken": broken, "modules": [*sys.modules], "connections": connections}))
"""

BROKEN = {
    "missing": ("import an_sdk_that_is_not_installed", "an_sdk_that_is_not_installed"),
    "garbled": ("class Plugin(:", "SyntaxError"),
    "exits": ("raise SystemExit(1)", "SystemExit"),
    "misnamed": ("Other = 1", "no attribute 'Plugin'"),
    "foreign": ("class Plugin: pass", "not a Provider"),
    "unfinished": ("from fabric_kernel.providers import Provider as Plugin", "lacks create, destroy, spawn"),
}


def python(*arguments, site, cwd):
    env = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, "-P", *arguments], env=env, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_surveying_every_provider_imports_no_sdk_and_calls_nothing(tmp_path):
    survey = json.loads(python("-c", SURVEY, site=tmp_path, cwd=tmp_path))
    assert survey["loaded"].keys() >= {"e2b", "daytona", "modal", "vercel", "boxd", "exe", "kubernetes"}
    assert (survey["broken"], survey["connections"]) == ({}, [])
    assert not SDKS & set(survey["modules"])


def test_a_broken_plugin_is_named_and_breaks_nothing_else(tmp_path):
    for name, (source, _) in BROKEN.items():
        (tmp_path / f"plugin_{name}.py").write_text(source)
    entries = [f"{name} = plugin_{name}:Plugin" for name in BROKEN] + ["e2b = plugin_exits:Plugin"]
    record = tmp_path / "plugins-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: plugins\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("\n".join(["[fabric_kernel.providers]", *entries]))

    survey = json.loads(python("-c", SURVEY, site=tmp_path, cwd=tmp_path))
    assert sorted(survey["loaded"]) == provider_names()
    assert survey["loaded"]["e2b"] == "fabric_kernel.providers.e2b"
    for name, (_, cause) in BROKEN.items():
        assert re.search(f"plugin '{name}' .* is broken: .*{cause}", survey["broken"][name])


def test_the_example_plugin_installs_and_passes_the_suite(tmp_path):
    site = tmp_path / "site"
    offline = ["--offline", "--no-deps", "--no-build-isolation", "--no-cache"]
    install = [find_uv_bin(), "pip", "install", "--python", sys.executable, "--target", site]
    subprocess.run([*install, *offline, EXAMPLE], check=True)
    # Away from this repository, so that neither its settings nor the example's source help.
    shutil.copy(EXAMPLE / "test_folder.py", tmp_path)
    report = python("-m", "pytest", "-q", f"--basetemp={tmp_path / 't'}", site=site, cwd=tmp_path)
    assert re.search(r"\d+ passed", report)


def test_the_example_is_as_short_as_the_manual_says():
    files = ("fabric_folder.py", "pyproject.toml", "test_folder.py")
    assert sum((EXAMPLE / name).read_text().count("\n") for name in files) < 100


@pytest.mark.parametrize("name", ANSWERS)
def test_a_place_without_a_provider_gets_an_answer_and_a_recipe(name):
    with pytest.raises(UsageError, match=f"(?i)no provider '{name}': .*(use|handoff) "):
        load_provider(name)
    assert f"`{name}`" in (DOCS / "providers" / "elsewhere.md").read_text()


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(UsageError, match="Did you mean 'daytona'"):
        load_provider("daytonna")
