"""Parses a large message in steps, and leaves the payload that the gateway only passes on as text.

A parser here is a generator that yields between steps and returns its result. `in_steps` lets other calls run at those
points. A thread would not help, because the JSON libraries hold the interpreter's lock.
"""

import asyncio
import codecs
import time
from array import array
from collections.abc import Generator, Iterator
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from gateway.core.wire import codec

T = TypeVar("T")
Steps = Generator[None, None, T]

# Below these sizes one full parse is cheaper than splitting the message first.
LARGE_RESULT_BYTES = 32 * 1024
LARGE_REQUEST_BYTES = 1024 * 1024
# A slice stays in the processor's cache while it is looked at.
_SLICE_BYTES = 256 * 1024
_LONGEST_TURN_SECONDS = 0.015
# The calls that came during a turn each need several turns of the event loop, and a round trip to their server.
_LONGEST_PAUSE_SECONDS = 0.02
# As signed bytes, these are the changes of depth: 1 and -1.
_BRACKET_AS_STEP = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_UNSPLITTABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, codec.InvalidJsonError)


class _SplitResponse(msgspec.Struct, forbid_unknown_fields=True):
    jsonrpc: str
    id: int | str
    result: dict[str, msgspec.Raw]


class _SplitRequest(msgspec.Struct, forbid_unknown_fields=True):
    jsonrpc: str
    id: int | str
    method: str
    params: dict[str, msgspec.Raw]


_split_response = msgspec.json.Decoder(_SplitResponse).decode
_split_request = msgspec.json.Decoder(_SplitRequest).decode


async def in_steps(steps: Steps[T]) -> T:
    turn_began = time.perf_counter()
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        if (turn := time.perf_counter() - turn_began) > _LONGEST_TURN_SECONDS:
            await asyncio.sleep(min(turn / 3, _LONGEST_PAUSE_SECONDS))
            turn_began = time.perf_counter()


def loads_from_server(data: bytes) -> Any:
    """`parse_from_server` with no pauses, for a pipe, whose messages must stay in order."""
    steps = parse_from_server(data)
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def parse_from_server(data: bytes) -> Steps[Any]:
    """Like `codec.loads`, but a large result's `structuredContent` object becomes a `LazyObject`."""
    if len(data) < LARGE_RESULT_BYTES:
        return codec.loads(data)
    try:
        response = _split_response(data)
        result = yield from _members(response.result, "structuredContent", len(data))
    except _UNSPLITTABLE:
        return (yield from _parse_whole(data))
    return {"jsonrpc": response.jsonrpc, "id": response.id, "result": result}


def parse_from_client(data: bytes) -> Steps[Any]:
    """Like `codec.loads`, but a request's `arguments` object becomes a `LazyObject`."""
    try:
        request = _split_request(data)
        params = yield from _members(request.params, "arguments", len(data))
    except _UNSPLITTABLE:
        return (yield from _parse_whole(data))
    return {"jsonrpc": request.jsonrpc, "id": request.id, "method": request.method, "params": params}


def _members(members: dict[str, msgspec.Raw], lazy_name: str, message_bytes: int) -> Steps[codec.Json]:
    parsed = {}
    for name, raw in members.items():
        yield
        text = memoryview(raw)
        if name == lazy_name and text[0] == ord("{"):
            parsed[name] = yield from _left_as_text(text, message_bytes)
        else:
            parsed[name] = yield from _parse_whole(text)
    return parsed


def _parse_whole(text: bytes | memoryview) -> Steps[Any]:
    has_negative_zero = codec.may_hold_negative_zero(text)
    yield
    value = codec.loads_knowing(text, has_negative_zero=has_negative_zero)
    yield
    return value


def _left_as_text(text: memoryview, message_bytes: int) -> Steps[codec.LazyObject]:
    # msgspec does not check the encoding of what it skips.
    utf8, has_line_break = codecs.getincrementaldecoder("utf-8")(), False
    for start in range(0, len(text), _SLICE_BYTES):
        piece = bytes(text[start : start + _SLICE_BYTES])
        if not piece.isascii() or utf8.getstate()[0]:
            utf8.decode(piece)
        has_line_break = has_line_break or b"\n" in piece or b"\r" in piece
        yield
    if has_line_break:  # it can only be white space here, and it would break SSE and stdio framing
        return codec.LazyObject(bytes(text).replace(b"\n", b" ").replace(b"\r", b" "))
    # A view spares a copy, but keeps the whole message in memory.
    return codec.LazyObject(text if len(text) > max(_SLICE_BYTES, 0.9 * message_bytes) else bytes(text))


def nests_deeper_than(limit: int, text: bytes) -> Steps[bool]:
    """For valid JSON. It looks only at the brackets, so nothing has to be parsed."""
    depth = 0
    for brackets in outside_strings(text, b"[]{}"):
        steps = array("b", brackets.translate(_BRACKET_AS_STEP))
        if max(accumulate(steps, initial=depth)) > limit:
            return True
        depth += sum(steps)
        yield
    return False


def outside_strings(text: bytes, marks: bytes) -> Iterator[bytes]:
    """For each slice of the JSON text, those of its characters that are among `marks` and not inside a string."""
    others, carried, is_in_string = bytes(range(256)).translate(None, b'"' + marks), b"", False
    for start in range(0, len(text), _SLICE_BYTES):
        piece = carried + text[start : start + _SLICE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" if piece.endswith(b"\\") else b""  # an escape that the slice cut in two
        # Dropping two quotes in a row changes nothing about which marks are inside a string.
        parts = piece.translate(None, others).replace(b'""', b"").split(b'"')
        yield b"".join(parts[is_in_string::2])
        is_in_string ^= len(parts) % 2 == 0
