"""The SSE and line parsers give what a plain reading of the whole stream gives, wherever it is split."""

import re

import pytest

from gateway.core.wire import sse
from gateway.core.wire.lines import LineSplitter, TooLargeError
from tests.unit.wire.values import chunkings

BOM = b"\xef\xbb\xbf"
FIELDS = [b"data", b"data", b"data", b"event", b"id", b"retry", b"", b"Data", b" data", b"other", BOM + b"data"]
VALUES = [b"", b"a", b" a", b"{}", b"a:b", b"10", b"1.5", b"\0", "😀\u2028\x85".encode(), b"\x0b\x0c"]


def random_stream(rng):
    lines = [
        b"" if rng.random() < 0.3 else rng.choice(FIELDS) + rng.choice([b"", b":", b": "]) + rng.choice(VALUES)
        for _ in range(rng.randint(0, 12))
    ]
    return rng.choice([b"", BOM]) + b"".join(line + rng.choice([b"\n", b"\r", b"\r\n"]) for line in lines)


def read_whole(stream):
    """The HTML standard's algorithm, except that an event with empty data is no event."""
    events, data, name, pending_id, last_id, retry = [], [], "", None, None, None
    for line in re.split("\r\n|\r|\n", stream.decode("utf-8-sig"))[:-1]:
        field, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if not line:
            if "\n".join(data):
                events.append(((name or "message").encode(), "\n".join(data).encode()))
            data, name, last_id = [], "", pending_id
        elif field == "data":
            data.append(value)
        elif field == "event":
            name = value
        elif field == "id" and "\0" not in value:
            pending_id = value
        elif field == "retry" and re.fullmatch("[0-9]+", value):
            retry = int(value) / 1000
    return events, last_id, retry


def parse(chunks, limit=10_000):
    parser = sse.Parser(limit)
    return [event for chunk in chunks for event in parser.feed(chunk)], parser.last_id, parser.retry


def test_events_do_not_depend_on_the_split(rng):
    events = 0
    for _ in range(200):
        expected = read_whole(stream := random_stream(rng))
        events += len(expected[0])
        for chunks in chunkings(rng, stream):
            assert parse(chunks) == expected, chunks
    assert events > 20


def test_random_bytes_do_not_depend_on_the_split(rng):
    for _ in range(100):
        stream = b"".join(rng.choice([rng.randbytes(2), b"data:", b"id:", b"\n", b"\r", b"\n\n"]) for _ in range(20))
        for chunks in chunkings(rng, stream):
            assert parse(chunks) == parse([stream]), chunks


def test_what_is_encoded_is_read_back(rng):
    for data in VALUES[1:]:
        for chunks in chunkings(rng, sse.KEEP_ALIVE + sse.encode(data, "1-2") + sse.encode(data, name=b"endpoint")):
            assert parse(chunks) == ([(b"message", data), (b"endpoint", data)], "1-2", None)


@pytest.mark.parametrize("event", [b"data: %b\n\n", b"data:%b\r\n\r\n", b"data: \ndata: %b\n\n"])
def test_the_event_limit_is_exact_at_every_split(rng, event):
    room = 20 - event.count(b"\ndata")
    for chunks in chunkings(rng, event % (b"x" * room) * 3):
        assert [len(data) for _, data in parse(chunks, 20)[0]] == [20] * 3
    for chunks in chunkings(rng, event % (b"x" * (room + 1))):
        with pytest.raises(TooLargeError, match="20 bytes"):
            parse(chunks, 20)


@pytest.mark.parametrize("chunk", [b"x", b":", b"data\n", b"data: x\n"])
def test_an_endless_event_is_refused(chunk):
    with pytest.raises(TooLargeError):
        parse([chunk] * 200, 100)


def test_lines_do_not_depend_on_the_split(rng):
    pieces, limit = [b"\n", b"\n", b"\r\n", b"\r", b"a", b"bcd", b"\x0c", "\u2028\x85".encode()], 8
    dropped = 0
    for _ in range(300):
        stream = b"".join(rng.choices(pieces, k=rng.randint(0, 16)))
        lines = stream.removesuffix(b"\n").split(b"\n") if stream else []
        expected = [line.removesuffix(b"\r") if len(line) <= limit else None for line in lines]
        dropped += expected.count(None)
        for chunks in chunkings(rng, stream):
            splitter = LineSplitter(limit)
            assert [line for chunk in chunks for line in splitter.feed(chunk)] + splitter.flush() == expected, chunks
    assert dropped > 20


def test_an_endless_line_is_reported_at_once_and_once():
    splitter = LineSplitter(10)
    assert [splitter.feed(b"x" * 6) for _ in range(4)] == [[], [None], [], []]
    assert splitter.feed(b"\nnext\n") == [b"next"]
