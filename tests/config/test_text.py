import os
import string

import pytest
from hypothesis import HealthCheck, example, given, settings, strategies

from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.text import MAX_BYTES, read_text
from fabric_kernel.errors import AuthError, ConfigError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_files_read_the_same_however_they_were_saved(root, encoding, newline):
    text = "FIRST_KEY=Zürich €\nSECOND_KEY='a b' # note\n"
    (root / ".env").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_text(root / ".env") == text
    assert Secrets(root).from_file() == {"FIRST_KEY": "Zürich €", "SECOND_KEY": "a b"}


@settings(derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(text=strategies.text(string.ascii_letters + string.punctuation + "éüÃ©€名"))
@example(text='é=WI1INRW"<S&%w.l$%n2hD|')
def test_utf_8_is_never_taken_for_another_encoding(root, text):
    (root / "file").write_bytes(text.encode())
    assert read_text(root / "file") == text


@pytest.mark.parametrize(
    "line", ["MY_KEY: hush", "set MY_KEY=hush", "my_key=hush", 'MY_KEY="hush', "MY_KEY="]
)
def test_a_key_on_a_line_that_sets_nothing_is_pointed_out(root, line):
    (root / ".env").write_text(f"# MY_KEY\nNOT_MY_KEY=MY_KEY\n{line}\n")
    with pytest.raises(AuthError, match=r"line 3 of \.env is not MY_KEY=VALUE") as refusal:
        Secrets(root).require("MY_KEY")
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"x" * (MAX_BYTES + 1), "over the limit"),
        (b"\x89PNG\r\n\x1a\n\0\xff", "not text"),
        ("A=1".encode("utf-16-le"), "encoding is not marked"),
    ],
    ids=["large", "binary", "unmarked UTF-16"],
)
def test_what_is_not_a_small_text_is_refused(root, data, message):
    (root / "file").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_text(root / "file")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_instead_of_awaited(root):
    os.mkfifo(root / "pipe")
    with pytest.raises(ConfigError, match="not a regular file"):
        read_text(root / "pipe")
