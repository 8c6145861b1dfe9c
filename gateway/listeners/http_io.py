"""Writes a reply, as JSON or as a stream of events."""

from collections.abc import Mapping

from aiohttp import web

from gateway.exchange.deadlines import Deadlines
from gateway.exchange.faults import Fault
from gateway.listeners.messages import refusal
from gateway.listeners.outbox import Outbox
from gateway.wire import sse

# Marks a request after which its connection closes, as during a drain.
IS_LAST = web.RequestKey("is_last", bool)
# Marks a request whose connection is one of the last, which serve only work that is under way.
IS_IN_RESERVE = web.RequestKey("is_in_reserve", bool)

_JSON = {"Content-Type": "application/json"}
_STREAM = {"Content-Type": sse.CONTENT_TYPE, "Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}


def json_response(body: bytes | None, status: int, headers: Mapping[str, str] | None = None) -> web.Response:
    if body is None:
        return web.Response(status=status, headers=headers)
    return web.Response(body=body, status=status, headers={**_JSON, **headers} if headers else _JSON)


def fault_response(fault: Fault) -> web.Response:
    response = json_response(refusal(fault), fault.status, fault.headers)
    if fault.status == 408 or fault.reason == "sign_in_limit":
        response.force_close()
    return response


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
            data += b"".join([sse.encode(event, event_id) for event, event_id in outbox.take()])
            if outbox.is_finished:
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
