"""Writes a reply, as JSON or as a stream of events."""

import asyncio
from collections.abc import AsyncIterator, Mapping

from aiohttp import web

from gateway.core.clock import Deadlines
from gateway.core.exchange.faults import Fault
from gateway.core.wire import sse
from gateway.proxy.listeners.messages import refusal
from gateway.proxy.listeners.outbox import Outbox

# Marks a request after which its connection closes, as during a drain.
IS_LAST = web.RequestKey("is_last", bool)
# Marks a request whose connection is one of the last, which serve only work that is under way.
IS_IN_RESERVE = web.RequestKey("is_in_reserve", bool)

_SLICE_BYTES = 256 * 1024
_JSON = {"Content-Type": "application/json"}
_STREAM = {"Content-Type": sse.CONTENT_TYPE, "Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}


def json_response(body: bytes | None, status: int, headers: Mapping[str, str] | None = None) -> web.Response:
    if body is None:
        return web.Response(status=status, headers=headers)
    headers = {**_JSON, **headers} if headers else _JSON
    if len(body) > _SLICE_BYTES:
        return web.Response(body=_slices(body), status=status, headers={**headers, "Content-Length": str(len(body))})
    return web.Response(body=body, status=status, headers=headers)


async def _slices(data: bytes) -> AsyncIterator[bytes]:
    """aiohttp would copy a whole message to put its framing in front, and other calls would wait meanwhile."""
    for start in range(0, len(data), _SLICE_BYTES):
        yield data[start : start + _SLICE_BYTES]
        await asyncio.sleep(0)


def fault_response(fault: Fault) -> web.Response:
    response = json_response(refusal(fault), fault.status, fault.headers)
    if fault.status == 408 or fault.reason == "sign_in_limit":
        response.force_close()
    return response


async def _write_large_events(
    response: web.StreamResponse, first: bytes, events: list[tuple[bytes, str | None]]
) -> bytes:
    """Returns what comes after the last large event, so that small events still go out in one write."""
    unwritten = [first]
    for event, event_id in events:
        if len(event) <= _SLICE_BYTES:
            unwritten.append(sse.encode(event, event_id))
            continue
        await response.write(b"".join([*unwritten, sse.event_start(event_id)]))
        async for piece in _slices(event):
            await response.write(piece)
        unwritten = [sse.EVENT_END]
    return b"".join(unwritten)


async def stream_response(
    request: web.BaseRequest,
    outbox: Outbox,
    keep_alives: Deadlines[Outbox],
    headers: Mapping[str, str] | None,
    opening: bytes = b"",
) -> web.StreamResponse:
    response = web.StreamResponse(headers={**_STREAM, **headers} if headers else _STREAM)
    if request.get(IS_LAST):
        response.force_close()
    if request.transport is not None:
        outbox.on_overflow = request.transport.abort
    try:
        await response.prepare(request)
        data = opening
        while True:
            data = await _write_large_events(response, data, outbox.take())
            if outbox.is_finished and not outbox.has_events:
                await response.write_eof(data)
                return response
            await response.write(data or sse.KEEP_ALIVE)
            data = b""
            if not outbox.has_events and not outbox.is_finished:
                keep_alives.start(outbox)
                try:
                    await outbox.changed()
                finally:
                    keep_alives.stop(outbox)
    except ConnectionError:
        return response
