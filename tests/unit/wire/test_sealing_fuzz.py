"""A sealed token opens only as it was given, for its purpose, under its key."""

import pytest

from gateway.core.wire.sealing import BrokenSealError, Sealer, UnknownKeyError, looks_sealed
from tests.unit.wire.values import string


def test_anything_sealed_opens_and_shows_nothing(rng):
    sealer = Sealer([rng.randbytes(32)])
    for size in range(100):
        token = sealer.seal("state", plain := rng.randbytes(size))
        assert (looks_sealed(token), token.isascii(), sealer.open("state", token)) == (True, True, plain)
        assert sealer.seal("state", plain) != token


@pytest.mark.parametrize("size", [0, 1, 2])  # each leaves other spare bits in the last character
def test_every_change_of_one_character_is_refused(rng, size):
    sealer = Sealer([rng.randbytes(32)])
    token = sealer.seal("state", rng.randbytes(size))
    changed = {
        token[:at] + piece + token[at + removed :]
        for at in range(len(token) + 1)
        for removed in (0, 1, len(token))
        for piece in ["", *"ABQgw0-_+/=. \né\ud83d"]
    }
    for forged in changed - {token}:
        with pytest.raises(BrokenSealError):
            sealer.open("state", forged)


def test_random_text_is_refused(rng):
    sealer = Sealer([rng.randbytes(32)])
    header = sealer.seal("state", b"").rpartition(".")[0]
    for _ in range(500):
        with pytest.raises(BrokenSealError):
            sealer.open("state", rng.choice(["", "meg1.", f"{header}."]) + string(rng))


def test_keys_rotate_and_purposes_stay_apart(rng):
    old, new = rng.randbytes(32), rng.randbytes(32)
    both = Sealer([new, old])
    assert both.open("state", Sealer([old]).seal("state", b"kept")) == b"kept"
    token = both.seal("state", b"fresh")
    assert Sealer([new]).open("state", token) == b"fresh"
    with pytest.raises(UnknownKeyError):
        Sealer([old]).open("state", token)
    with pytest.raises(BrokenSealError):
        both.open("task", token)
