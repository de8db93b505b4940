import random

import pytest

from fabric_kernel.config.options import make_target, split_target, target_words
from fabric_kernel.config.target import Target
from fabric_kernel.errors import UsageError
from fabric_kernel.proxy.placeholders import ConcealedStream, Credential, Swap
from fabric_kernel.sandbox.following import follow


def test_a_value_is_concealed_wherever_a_stream_is_cut():
    chance, credential = random.Random(1), Credential("KEY", "ababac/", ())
    for _ in range(300):
        text = "".join(chance.choices(["ab", "a", "c/", "ababac/", "\n"], k=12))
        cuts = sorted(chance.choices(range(len(text)), k=6))
        stream = ConcealedStream(Swap([credential]))
        pieces = [
            stream.feed(text[start:end].encode())
            for start, end in zip([0, *cuts], [*cuts, None], strict=True)
        ]
        arrived = b"".join([*pieces, stream.feed(b"", is_last=True)]).decode()
        assert arrived == text.replace(credential.value, credential.placeholder)


def target(text, folder):
    return make_target(*split_target(text), folder)


def test_secrets_are_stored_and_shown_without_their_value(tmp_path):
    made = target("docker --env A --secret A@x.org --secret A@*.y.org,[::1]:8 --proxy", tmp_path)
    assert target_words(made) == ["docker", "--secret", "A@*.y.org,[::1]:8", "--proxy"]
    assert Target.from_json(made.to_json()) == made
    for wrong in (
        "sk-value",
        "A=sk-value@x.org",
        "A@https://x.org",
        "A@*",
        "A@*.com",
        "A@x.org:0",
        "A@x.org,B@y",
    ):
        with pytest.raises(UsageError) as refusal:
            target(f"docker --secret {wrong}", tmp_path)
        assert "sk-value" not in str(refusal.value)


@pytest.mark.parametrize(
    ("source", "wanted", "typed", "expected"),
    [
        ("--network false", "", [], "--network false"),
        ("--network false", "--network true --proxy", [], "--network false"),
        ("--network false", "--proxy", ["proxy"], "--network false --proxy"),
        ("--network false", "--network true", ["network"], "--network true"),
        ("--network false --proxy", "--network false", [], "--network false --proxy"),
        ("--network a.org,b.org", "--network b.org,c.org", [], "--network b.org"),
        ("--network a.org --proxy", "--network false", [], "--network false"),
        ("--secret A@a.org --secret B@b.org --proxy", "--env B", [], "--secret A@a.org --env B"),
        ("--secret A@a.org", "--network false", ["network"], "--network false"),
        ("--secret A@a.org,b.org", "--network b.org", ["network"], "--network b.org --secret A@b.org"),
    ],
)
def test_only_a_typed_option_lifts_a_limit(source, wanted, typed, expected, tmp_path):
    moved = follow(target(f"e2b {wanted}", tmp_path), target(f"docker {source}", tmp_path), typed, tmp_path)
    assert moved == target(f"e2b {expected}", tmp_path)
