from types import SimpleNamespace

import pytest

from fabric_kernel.commands.completion import complete
from fabric_kernel.config.ssh_hosts import configured_hosts
from fabric_kernel.errors import UsageError
from fabric_kernel.providers.registry import load_provider
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.session import HostSession


@pytest.fixture(autouse=True)
def ssh_config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (more := tmp_path / ".ssh" / "more of them").mkdir(parents=True)
    (more / "work").write_text("host=Lab\nInclude config ~/.ssh/absent\n")
    (more.parent / "config").write_text(
        'Include "more of them/*"\nHost box big-* !old # gpu\n  HostName not-an-alias\nHost *\n'
    )


def test_hosts_come_from_included_files_too_and_are_no_patterns():
    assert configured_hosts() == ["box", "Lab"]


@pytest.mark.parametrize(("typed", "meant"), [("box", "ssh://box"), ("lab", "ssh://Lab")])
def test_a_host_given_as_a_provider_is_suggested(typed, meant):
    with pytest.raises(UsageError, match=meant):
        load_provider(typed)


@pytest.mark.parametrize("typed", ["ssh://b", "ssh://me@b", "slurm://b"])
def test_tab_completes_hosts(folder, typed):
    supervisor = SimpleNamespace(session=HostSession(folder, Reporter()), host=None)
    line = f"%fabric handoff {typed}"
    assert complete(supervisor, line, len(line)).matches == [f"{typed}ox"]
