"""`fabric doctor TARGET`."""

import shlex

import pexpect

from fabric_kernel.testing.faults import leftovers
from tests.support.notebook import WAIT
from tests.support.standins.service import KEY
from tests.support.standins.vercel import VercelStandIn

ALL = ["setup", "login", "python", "disk", "cell", "upload", "download", "round trip", "rate", "cleanup"]


def outcomes(report):
    return {each["check"]: each["ok"] for each in report["checks"]}


def test_a_server_is_tried_and_left_as_it_was(fabric, folder, fabric_home, host, far_path):
    (folder / "mine.txt").write_text("not for the trial")
    (far_path / "theirs.txt").write_text("nor is this")
    options = ["--dir", str(far_path), "--setup", "test ! -e mine.txt -a ! -e theirs.txt"]
    report = fabric.json("doctor", *shlex.split(host.words), *options)
    assert report["ok"] and outcomes(report) == dict.fromkeys(ALL, True)
    assert "B/s up" in report["checks"][-2]["detail"]
    assert [path.name for path in folder.iterdir()] == ["mine.txt"]
    assert [path.name for path in far_path.iterdir()] == ["theirs.txt"] and str(far_path) in fabric.stdout
    assert not list(host.home.rglob("up.bin"))
    assert not leftovers() and not list((fabric_home / "scratch").iterdir())


def test_a_failed_login_is_named_without_secrets_and_leaves_nothing(fabric, monkeypatch):
    monkeypatch.setenv("FORWARDED", "forwarded-value")
    launcher = "sh -c 'echo no way in: $FORWARDED typed-value https://me:in-a-url@lab >&2; exit 255'"
    options = ["--exec", launcher, "--env", "FORWARDED", "--env", "TYPED=typed-value"]
    report = fabric.json("doctor", "command", *options, code=1)
    assert outcomes(report) == {"setup": True, "login": False, "cleanup": True} and not report["ok"]
    assert report["checks"][1]["detail"].endswith("no way in: <FORWARDED> <TYPED> https://<login>@lab")
    assert not leftovers()


def test_a_billed_target_starts_only_after_a_yes(fabric, folder, monkeypatch):
    with VercelStandIn().running(monkeypatch) as service:
        refusal = fabric.json("doctor", "vercel", code=1)["checks"][-1]
        assert (refusal["check"], refusal["ok"]) == ("consent", False) and "--yes" in refusal["detail"]
        with pexpect.spawn(fabric.program, ["doctor", "vercel"], cwd=folder, timeout=WAIT) as terminal:
            terminal.expect_exact("[y/N]")
            terminal.sendline("")
            terminal.expect("nothing was started")
        assert not service.calls

        report = fabric.json(
            "doctor",
            "vercel",
            "--yes",
            "--setup",
            "echo $VERCEL_TOKEN; false",
            "--env",
            "VERCEL_TOKEN",
            code=1,
        )
        assert outcomes(report) == {"setup": True, "login": True, "python": False, "cleanup": True}
        assert "<VERCEL_TOKEN>" in fabric.stdout and KEY not in fabric.stdout + fabric.stderr
        assert len(service.boxes) == 1 and not service.live


def test_a_missing_key_is_a_failed_check_and_a_wrong_target_an_error(fabric, monkeypatch):
    monkeypatch.delenv("E2B_API_KEY", raising=False)
    (check,) = fabric.json("doctor", "e2b", code=1)["checks"]
    assert check["check"] == "setup" and "E2B_API_KEY is not set" in check["detail"]
    assert "Did you mean 'docker'" in fabric("doctor", "dokcer", code=2)
