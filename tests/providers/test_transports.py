"""The format that a terminal and one-shot commands share."""

import random

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fabric_kernel.common.wire.lines import Direction, x25519


@pytest.mark.parametrize("seed", range(5))
def test_the_key_exchange_agrees_with_openssl(seed):
    ours, theirs = (random.Random(2 * seed + side).randbytes(32) for side in range(2))
    ours_there, other = X25519PrivateKey.from_private_bytes(ours), X25519PrivateKey.from_private_bytes(theirs)
    assert x25519(ours) == ours_there.public_key().public_bytes_raw()
    assert x25519(ours, other.public_key().public_bytes_raw()) == other.exchange(ours_there.public_key())


def test_a_line_that_is_lost_repeated_cut_or_echoed_is_noticed():
    def opened(*lines, from_host=True):
        receiver = Direction(b"secret", from_host=from_host)
        return [receiver.open(line) for line in lines]

    sender = Direction(b"secret", from_host=True)
    first, second = sender.seal(b"first record"), sender.seal(b"second record")
    assert opened(first.replace(b"\n", b"\r\r\n"), second) == [b"first record", b"second record"]
    for lines in ([second], [first, first], [first[:-5]]):
        with pytest.raises(ValueError, match="lost or damaged"):
            opened(*lines)
    with pytest.raises(ValueError, match="lost or damaged"):
        opened(first, from_host=False)
