"""Reads a request's body and writes a reply, as JSON or as a stream of events."""

from collections.abc import Mapping
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from gateway.config.limits import LimitSettings
from gateway.exchange.clock import Clock
from gateway.exchange.faults import Fault, invalid_request
from gateway.listeners.messages import parse, too_large
from gateway.listeners.outbox import Outbox
from gateway.wire import codec, jsonrpc, sse

_JSON = {"Content-Type": "application/json"}
_STREAM = {"Content-Type": sse.CONTENT_TYPE, "Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}


async def read_message(request: web.BaseRequest, limits: LimitSettings) -> Any:
    headers, limit = request.headers, limits.max_message_bytes
    # A web page can send other types without asking the gateway first.
    if headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise invalid_request("The Content-Type must be application/json.", status=415)
    if (request.content_length or 0) > limit:
        raise too_large(limits)
    if "Expect" in headers and request.version == HttpVersion11 and request.transport is not None:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, size, content = [], 0, request.content
    try:
        while not content.at_eof():
            chunks.append(chunk := await content.readany())
            if (size := size + len(chunk)) > limit:
                raise too_large(limits)
    except (HttpProcessingError, web.RequestPayloadError):
        raise invalid_request("The request's body is cut short, or its encoding is broken.") from None
    return parse(b"".join(chunks), limits)


def json_response(body: bytes | None, status: int, headers: Mapping[str, str] | None = None) -> web.Response:
    if body is None:
        return web.Response(status=status, headers=headers)
    return web.Response(body=body, status=status, headers={**_JSON, **headers} if headers else _JSON)


def fault_response(fault: Fault) -> web.Response:
    return json_response(codec.dumps(jsonrpc.error(None, fault.as_error())), fault.status, fault.headers)


async def stream_response(
    request: web.BaseRequest, outbox: Outbox, clock: Clock, keep_alive: float, opening: bytes = b""
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_STREAM)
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
                timer = clock.call_later(keep_alive, outbox.wake)
                try:
                    await outbox.changed()
                finally:
                    timer.cancel()
    except ConnectionError:
        return response
