"""Large messages, parsed in steps, against the plain parser."""

import asyncio
import itertools
import json

import pytest

from gateway.config.limits import LimitSettings
from gateway.core.exchange.faults import ClientFault
from gateway.core.wire import codec, large_json
from gateway.proxy.listeners.messages import parse_large, parse_small
from tests.unit.wire.values import exactly, json_text, mutated


@pytest.fixture(params=[1, 2, 7, 4096])
def slices(request, monkeypatch):
    monkeypatch.setattr(large_json, "_SLICE_BYTES", request.param)


def request_with(arguments):
    return b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"t","arguments":%b}}' % arguments


async def outcome(parsing, data, limits):
    try:
        message = await parsing(data, limits) if parsing is parse_large else parsing(data, limits)
    except ClientFault as fault:
        return fault.reason
    written = codec.dumps(message)
    assert b"\n" not in written and b"\r" not in written
    return exactly(written), codec.digest(message)


async def test_a_request_reads_the_same_or_is_refused_alike(rng, slices):
    seen = set()
    for number in range(400):
        arguments = json_text(rng, kind=rng.choice(["object", "object", None])).encode()
        data = request_with(mutated(rng, arguments) if number % 2 else arguments)
        limits = LimitSettings.model_construct(max_nesting=rng.choice([3, 4, 128]))
        expected = await outcome(parse_small, data, limits)
        if not isinstance(expected, str):  # a value under a repeated name crosses too, so its depth counts
            with_repeats = json.loads(
                data, object_pairs_hook=lambda pairs: [value for _, value in pairs], parse_int=str
            )
            expected = "too_deep" if codec.nests_deeper_than(limits.max_nesting, with_repeats) else expected
        assert await outcome(parse_large, data, limits) == expected, data
        seen.add(expected if isinstance(expected, str) else "read")
    assert seen == {"read", "parse_error", "too_deep"}


async def test_brackets_and_escapes_in_strings_add_no_depth(rng, slices):
    for _ in range(300):
        value, depth = "", rng.randrange(1, 6)
        for _ in range(depth):
            noise = "".join(rng.choices('[]{}"\\a', k=rng.randrange(8)))
            value = rng.choice([[noise, value], {noise: value}])
        text = json.dumps(value).encode()
        for limit in (depth - 1, depth):
            assert await large_json.in_steps(large_json.nests_deeper_than(limit, text)) == (limit < depth), text


async def test_arguments_that_were_looked_at_are_sent_as_they_were_seen():
    message = await parse_large(request_with(b'{"service": "prod", "service": "test"}'), LimitSettings())
    assert b'{"service": "prod", "service": "test"}' in codec.dumps(message)
    assert message["params"]["arguments"]["service"] == "test"
    assert b"prod" not in codec.dumps(message) + codec.dumps([message, "\ud800"])


async def test_other_work_runs_between_long_steps(monkeypatch):
    monkeypatch.setattr(large_json.time, "perf_counter", itertools.count().__next__)
    other = asyncio.ensure_future(asyncio.sleep(0))
    await parse_large(request_with(b"{}"), LimitSettings())
    assert other.done()
