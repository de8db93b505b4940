import json
import re

import pytest

from fabric_kernel import Sandbox
from fabric_kernel.common.files.credentials import holds_credentials
from fabric_kernel.common.files.rules import Rules, line_that_sends
from fabric_kernel.errors import SnapshotError
from fabric_kernel.snapshots import Manifest, Store, export_snapshot, import_snapshot
from fabric_kernel.workspace.capture import capture_files
from tests.support.needs import need_program

VALUE = "4f9c2a7e51b8d063" * 2
BY_CONTENT = {
    "account.json": json.dumps({"private_key": f"-----BEGIN PRIVATE KEY-----\n{VALUE}\n"}),
    "login.json": json.dumps({"username": "ada", "key": VALUE}),
    "conf/db.yaml": "db:\n  password: hunter22\n",
    "conf/app.ini": "[db]\nurl = postgresql://ada:t0psy@db.test/x\n",
    "client.py": f'API_KEY = "{VALUE}"\n',
    "notes.md": "The hub's is hf_" + "aB" * 17,
    "cluster": f"users:\n- user:\n    token: {VALUE}\n",
}
BY_NAME = {"prod.env": "A=1", ".streamlit/secrets.toml": "", ".pgpass": "", "a[1].pem": ""}
ORDINARY = {
    "params.json": '{"key": "customer_id", "max_tokens": 512, "eos_token": "<|endoftext|>"}',
    "cache.json": json.dumps({"key": VALUE}),
    "de.json": '{"password": "Passwort", "secret": "Ein Geheimnis"}',
    "compose.yml": "DB_PASSWORD: ${DB_PASSWORD}\napi_key: OPENAI_API_KEY\nurl: mysql://user:password@db\n",
    "form.py": "password = request.form.value\napi_key = settings.s3_api_key_v2\n"
    "if '-----BEGIN PRIVATE KEY-----': 0",
    "readme.md": "AKIAIOSFODNN7EXAMPLE, and task-" + "a" * 40,
    ".streamlit/config.toml": "[theme]\n",
}
SECRETS = BY_CONTENT | BY_NAME


def test_content_is_judged_however_it_was_saved():
    for encoding in ("utf-8", "utf-16"):
        files = BY_CONTENT | ORDINARY
        held = [name for name, text in files.items() if holds_credentials(name, text.encode(encoding))]
        assert held == list(BY_CONTENT)


@pytest.mark.parametrize(
    ("lines", "sent"),
    [
        (["*", "!*/", "!*.json", "!*.py", "!.*", "!conf/**"], []),
        (["!*"], []),
        (["!*.pem", "!*"], ["a[1].pem"]),
        (["!*.env", "!/conf/db.yaml"], ["conf/db.yaml", "prod.env"]),
        (["!.pgpass", ".pgpass"], []),
    ],
)
def test_a_line_lifts_a_default_only_where_it_names_it(lines, sent):
    rules = Rules("", lines)
    files = SECRETS | dict.fromkeys((".git/config", ".venv/x.py", "n.ipynb"), "")
    assert [
        p for p, text in files.items() if rules.sends(p) and not rules.withholds(p, text.encode())
    ] == sent


async def test_each_is_named_once_with_the_line_that_sends_it(bench):
    await bench.start(SECRETS | ORDINARY)
    await bench.copy.sync()
    assert {name: text for name, text in bench.box.read().items() if not name.endswith("/")} == ORDINARY
    lines = re.findall("`(![^`]+)`", " ".join(bench.user.notices))
    assert sorted(lines) == sorted(map(line_that_sends, SECRETS))
    bench.host.write({".fabricignore": "\n".join(lines)})
    await bench.copy.sync()
    assert bench.box.read() == SECRETS | ORDINARY


async def test_an_upload_sends_credentials_only_by_name(bench):
    bench.outside.write(SECRETS | ORDINARY)
    copy = await bench.start()
    report = await copy.upload(bench.outside.path, "in")
    assert {entry["name"] for entry in report.skipped} == {f"in/{name}" for name in SECRETS}
    assert bench.user.said(f"`%fabric upload {bench.outside / '.pgpass'} in/.pgpass`")
    await copy.upload(bench.outside / "*.json", "json/")
    await copy.upload(bench.outside / "login.json")
    arrived = {name for name, text in bench.box.read().items() if text}
    assert arrived == {"login.json", "json/params.json", "json/cache.json", "json/de.json"} | {
        f"in/{name}" for name in ORDINARY
    }


async def test_an_export_leaves_out_credentials_even_if_the_snapshot_holds_them(bench):
    bench.host.write(SECRETS | ORDINARY | {".fabricignore": "!login.json\n!prod.env"})
    store, root, file = Store(), bench.host.path, bench.outside / "export"
    captured = await capture_files(bench.workspace, store)
    assert {"login.json", "prod.env"} < {entry.path for entry in captured.entries}
    manifest = Manifest(workspace=str(root), files=captured.entries, skipped_files=captured.skipped)
    [note] = export_snapshot(store, manifest, file)
    assert sorted(re.findall("`(![^`]+)`", note)) == sorted(map(line_that_sends, SECRETS))
    assert {entry.path for entry in import_snapshot(store, file, root).files if entry.size} == set(ORDINARY)


def test_an_isolated_sandbox_reads_dotenv_without_the_keys_of_providers(tmp_path, monkeypatch, caplog):
    need_program("bwrap")
    monkeypatch.chdir(tmp_path)
    dotenv, others = tmp_path / ".env", "OPENAI_API_KEY=mine\nMODE=test\n"
    dotenv.write_text(f"export E2B_API_KEY={VALUE}\n# DAYTONA_API_KEY={VALUE}\n{others}")
    with Sandbox.create("bubblewrap", workspace=tmp_path, mount=".:/again:ro") as sandbox:

        def seen():
            code = "print(*{open(f'{each}/.env').read() for each in ('.', '/workspace', '/again')}, end='')"
            return sandbox.run_code(code).stdout

        assert seen() == others
        dotenv.write_text(f"MODE=edited\nMODAL_TOKEN_SECRET='{VALUE}'\n")
        assert seen() == "MODE=edited\n"
        for count in range(3):  # The file system soon gives the first file's number out again.
            (tmp_path / "new").write_text(f"E2B_API_KEY={VALUE}\nMODE={count}")
            (tmp_path / "new").replace(dotenv)
            assert seen() == f"MODE={count}"
        assert "can read" not in caplog.text
    dotenv.unlink()
    with Sandbox.create("bubblewrap", workspace=tmp_path) as sandbox:
        dotenv.write_text(f"E2B_API_KEY={VALUE}\n{others}")
        assert sandbox.exec("cat .env; ! touch .env").stdout == others


def test_a_key_in_a_variable_is_not_exported_unasked(tmp_path):
    (tmp_path / ".env").write_text(f"SHOP_TOKEN={VALUE}")
    store, file = Store(), tmp_path / "export"
    with Sandbox.create("subprocess", workspace=tmp_path, env="SHOP_TOKEN") as sandbox:
        sandbox.run_code("import os; client = {'auth': 'Bearer ' + os.environ['SHOP_TOKEN']}")
        sandbox.snapshot("with")
        sandbox.run_code("del client")
        sandbox.snapshot("without")
    with pytest.raises(SnapshotError, match="holds the value of SHOP_TOKEN"):
        export_snapshot(store, store.find(tmp_path, "with"), file)
    for name in ("with", "without"):
        export_snapshot(store, store.find(tmp_path, name), file, with_keys=name == "with")
        assert (VALUE.encode() in file.read_bytes()) == (name == "with")
