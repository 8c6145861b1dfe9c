"""Reads the message in a request's body, within the limits of size, time and memory."""

import io
from typing import Any

from aiohttp import HttpVersion11, StreamReader, web
from aiohttp.http import HttpProcessingError

from gateway.config.limits import LimitSettings
from gateway.core.clock import Clock, Deadlines
from gateway.core.exchange.faults import LimitFault, invalid_request
from gateway.core.wire import mcp
from gateway.limits.descriptors import NO_CONNECTION_LEFT
from gateway.limits.memory import LARGE_BYTES, MemoryTurn, budget_for
from gateway.proxy.listeners.http_io import IS_IN_RESERVE
from gateway.proxy.listeners.messages import parse, too_large


class BodyReader:
    def __init__(self, timeout: float, clock: Clock) -> None:
        self._timeout = timeout
        self._awaited: Deadlines[StreamReader] = Deadlines(
            timeout, clock, lambda body: body.set_exception(TimeoutError())
        )

    async def read_message(self, request: web.BaseRequest, limits: LimitSettings) -> Any:
        # A web page can send other types without asking the gateway first.
        kind = request.headers.get("Content-Type", "")
        if kind != "application/json" and kind.partition(";")[0].strip().lower() != "application/json":
            raise invalid_request("The Content-Type must be application/json.", status=415)
        data, budget = await self.read_bytes(request, limits), budget_for(limits)
        if budget is not None:
            await budget.check_parsing(data)
        message = await parse(data, limits)
        if request.get(IS_IN_RESERVE) and mcp.is_new_work(message):
            raise LimitFault("connection_limit", NO_CONNECTION_LEFT, status=503)
        return message

    async def read_bytes(self, request: web.BaseRequest, limits: LimitSettings) -> bytes:
        headers, limit = request.headers, limits.max_message_bytes
        body, size, content = io.BytesIO(), 0, request.content
        if not content.is_eof() and (request.content_length or 0) > limit:
            raise too_large(limits)
        if "Expect" in headers and request.version == HttpVersion11 and request.transport is not None:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        turn = MemoryTurn(budget_for(limits), can_be_sent_again=True)
        try:
            if (request.content_length or 0) > LARGE_BYTES:  # taking what is buffered would let as much again come in
                await turn.wait_for_room(LARGE_BYTES + 1)
            # aiohttp decompresses a piece at a time, so a small body that unpacks to a huge one stops at the limit.
            while not content.at_eof():
                size += body.write(content.read_nowait() or await self._wait_for_more(content))
                if size > limit:
                    raise too_large(limits)
                if size > LARGE_BYTES:
                    await turn.wait_for_room(size)
        except (HttpProcessingError, web.RequestPayloadError):
            raise invalid_request("The request's body is cut short, or its encoding is broken.") from None
        except TimeoutError:
            cause = f"Nothing more of the request's body came for {self._timeout:g} s (http.read_timeout)."
            raise invalid_request(cause, status=408, reason="request_timeout") from None
        finally:
            turn.end()
        return body.getvalue()

    async def _wait_for_more(self, content: StreamReader) -> bytes:
        self._awaited.start(content)
        try:
            return await content.readany()
        finally:
            self._awaited.stop(content)

    def close(self) -> None:
        self._awaited.close()
