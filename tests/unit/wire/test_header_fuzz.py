"""Header values that mirror parts of a message."""

import re

import pytest

from gateway.core.wire import codec, headers
from tests.unit.wire.values import CHARACTERS, EDGE_NUMBERS, SURROGATES, number_text, string

PIECES = [*CHARACTERS, *SURROGATES, "=?base64?", "?=", "=?BASE64?", "YQ==", "abc", "\r\nX-Other: 1"]
MIRRORS = headers.mirrors_of({"properties": {"outer": {"properties": {"inner": {"x-mcp-header": "Region"}}}}})


def texts(rng):
    return ["".join(rng.choices(PIECES, k=rng.randint(0, 4))) for _ in range(3000)]


def test_any_text_becomes_a_safe_header_and_comes_back(rng):
    for text in texts(rng):
        value = headers.encode_value(text)
        assert re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value), text
        assert headers.decode_value(value) == text


def test_any_header_is_decoded_or_refused(rng):
    for value in texts(rng):
        decoded = headers.decode_value(value)
        if re.search(r"[^\t -~]", value):
            assert decoded is None, value
        elif not value.strip(" \t").startswith("=?base64?"):
            assert decoded == value.strip(" \t")


@pytest.mark.parametrize("value", ["=?base64?YQ?=", "=?base64?Y Q==?=", "=?base64?/w==?=", "=?base64?YQ==YQ==?="])
def test_broken_base64_is_refused(value):
    assert headers.decode_value(value) is None


def test_a_mirror_matches_its_own_argument_and_no_other(rng):
    def arguments(value):
        return {"outer": {"inner": value}}

    numbers = [codec.loads(text.encode()) for text in [*EDGE_NUMBERS, *(number_text(rng) for _ in range(300))]]
    for value in [True, False, *numbers, *(string(rng) for _ in range(300))]:
        sent = headers.mirror(MIRRORS, arguments(value))
        assert list(sent) == ["mcp-param-region"]
        assert headers.mismatch(MIRRORS, arguments(value), sent) is None
        for other, header in [("hunter2", sent), (None, sent), (value, {})]:
            assert "hunter2" not in headers.mismatch(MIRRORS, arguments(other), header)


@pytest.mark.parametrize("number", [2**53 + 1, 2**80 + 1])
def test_neighbouring_big_integers_do_not_match(number):
    assert headers.mismatch(MIRRORS, {"outer": {"inner": number}}, {"mcp-param-region": str(number - 1)})
