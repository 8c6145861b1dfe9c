"""The JSON codec against the standard library's parser."""

import json

import pytest

from gateway.core.wire import codec
from gateway.core.wire.large_json import loads_from_server
from tests.unit.wire.values import EDGE_NUMBERS, exactly, json_text, mutated

PADDING = "x" * 40_000


def crossed(load, data):
    """The value after a trip through the codec, or None if it was refused."""
    try:
        written = codec.dumps(load(data))
    except codec.InvalidJsonError:
        return None
    assert b"\n" not in written and b"\r" not in written
    return [exactly(written)]


def expected(data):
    try:
        return [exactly(data)]
    except ValueError:
        return None


def large_response(structured):
    return b'{"jsonrpc":"2.0","id":1,"result":{"padding":"%b","structuredContent":%b}}' % (PADDING.encode(), structured)


@pytest.mark.parametrize("text", [*EDGE_NUMBERS, "-0"], ids=lambda text: f"{text[:30]}({len(text)})")
@pytest.mark.parametrize("neighbour", ["null", '"\\ud83d"'], ids=["fast path", "slow path"])
def test_a_number_keeps_its_spelling(text, neighbour):
    data = f"[{text},{neighbour}]".encode()
    assert codec.dumps(codec.loads(data)) == data


def test_any_value_crosses_exactly(rng):
    for _ in range(1500):
        data = json_text(rng).encode()
        assert crossed(codec.loads, data) == [exactly(data)], data


def test_damaged_text_is_refused_exactly_when_it_is_not_json(rng):
    refused = 0
    for _ in range(3000):
        data = mutated(rng, json_text(rng).encode())
        assert crossed(codec.loads, data) == expected(data), data
        refused += expected(data) is None
    assert 1000 < refused < 2900


def test_a_large_result_reads_the_same_on_the_lazy_path(rng):
    lazy = 0
    for _ in range(200):
        data = large_response(json_text(rng, kind=rng.choice(["object", "object", None])).encode())
        assert crossed(loads_from_server, data) == crossed(codec.loads, data) == [exactly(data)]
        structured = loads_from_server(data)["result"]["structuredContent"]
        if isinstance(structured, codec.LazyObject):
            lazy += 1
            assert dict(structured) == codec.loads(data)["result"]["structuredContent"]
    assert lazy > 50


def test_the_lazy_path_refuses_what_the_plain_one_does(rng):
    for _ in range(800):
        structured = mutated(rng, json_text(rng, kind="object").encode())
        data = large_response(structured)
        assert crossed(loads_from_server, data) == expected(data), structured


@pytest.mark.parametrize(
    "envelope", ['"id":1,"x-extra":1', f'"id":{2**80 + 1}', '"id":"\\ud83d"', '"id":1.0', '"id":null']
)
def test_the_lazy_path_keeps_any_envelope(envelope):
    data = large_response(b"{}").replace(b'"id":1', envelope.encode())
    assert crossed(loads_from_server, data) == [exactly(data)]


def test_a_digest_ignores_order_and_nothing_else(rng):
    def shuffled(value):
        if isinstance(value, dict):
            return {name: shuffled(value[name]) for name in rng.sample(list(value), len(value))}
        return [shuffled(item) for item in value] if isinstance(value, list) else value

    seen = {}
    for _ in range(1000):
        value = codec.loads(json_text(rng, kind="object").encode())
        assert codec.digest(shuffled(value)) == codec.digest(value)
        assert seen.setdefault(codec.digest(value), value) == value
    assert (
        len({codec.digest(codec.loads(text)) for text in (b"1", b'"1"', b"true", b"[1]", b"1.00000000000000001")}) == 5
    )


@pytest.mark.parametrize("depth", [1, 200, 300, 900])
def test_deep_values_cross_and_are_measured(depth):
    data = b"[" * depth + b"]" * depth
    try:
        value = codec.loads(data)
    except codec.InvalidJsonError:
        assert depth > 300
    else:
        assert codec.dumps(value) == data
        assert (codec.nests_deeper_than(depth - 1, value), codec.nests_deeper_than(depth, value)) == (True, False)


@pytest.mark.parametrize("load", [codec.loads, loads_from_server])
def test_bottomless_nesting_is_refused(load):
    with pytest.raises(codec.InvalidJsonError, match="nested"):
        load(large_response(b'{"a":' * 500_000 + b"1" + b"}" * 500_000))


def test_an_error_quotes_nothing():
    whole = json.dumps({"answer": "hunter2", "n": [1, 2]}).encode()
    for data in [*(whole[:end] for end in range(len(whole))), whole + b"hunter2", whole.replace(b"2", b"2\xff")]:
        with pytest.raises(codec.InvalidJsonError) as refusal:
            codec.loads(data)
        assert "hunter" not in str(refusal.value)
