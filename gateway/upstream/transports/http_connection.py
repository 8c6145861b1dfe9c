"""One HTTP/1.1 connection to a server, parsed by llhttp.

aiohttp's client would cost as much processor time as all the rest of a call, for features that are not used here.
"""

import asyncio
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import httptools

from gateway.exchange.faults import UnknownOutcome

_MAX_HEAD_BYTES = 256 * 1024
# Reading pauses while this much waits for its reader, and a compressed body unpacks this much at a time.
_BUFFER_BYTES = 512 * 1024
_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS


class StreamCut(UnknownOutcome):
    def __init__(self) -> None:
        super().__init__("the server's stream ended without a response")


class Response:
    """`release` must be called, at the end of the body or to hang up."""

    __slots__ = (
        "_buffered",
        "_chunks",
        "_connection",
        "_headers",
        "_unpacker",
        "_waiter",
        "failure",
        "is_whole",
        "status",
    )

    def __init__(self, connection: "Connection") -> None:
        # 0 until the headers have come.
        self.status = 0
        self.is_whole = False
        # Why no more will come, if the response is not whole.
        self.failure: str | None = None
        self._connection: Connection | None = connection
        self._headers: dict[bytes, bytes] = {}
        self._chunks: deque[bytes] = deque()
        self._buffered = 0
        self._unpacker: zlib._Decompress | None = None
        self._waiter: asyncio.Future[None] | None = None

    def header(self, name: bytes) -> str | None:
        """`name` is in lower case. The values of a repeated header come on a line each."""
        value = self._headers.get(name)
        return None if value is None else value.decode(errors="surrogateescape").strip()

    def changed(self) -> "asyncio.Future[None]":
        assert self._connection is not None
        self._waiter = self._connection.loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def whole_body(self) -> bytes | None:
        """The rest of the body if it has all arrived and is not compressed, which is the usual case."""
        if not self.is_whole or self._unpacker is not None:
            return None
        body = b"".join(self._chunks)
        self._chunks.clear()
        return body

    async def read(self) -> bytes:
        """The next part of the body; empty at its end."""
        while True:
            if self._chunks:
                if chunk := self._take():
                    return chunk
            elif self.is_whole:
                return b""
            elif self.failure is not None or self._connection is None:
                raise StreamCut
            else:
                self._buffered = 0
                self._connection.resume()
                await self.changed()

    def _take(self) -> bytes:
        chunk = self._chunks.popleft()
        if self._unpacker is None:
            return chunk
        try:
            chunk = self._unpacker.decompress(chunk, _BUFFER_BYTES)
        except zlib.error:
            raise UnknownOutcome("the server's reply is compressed, and damaged") from None
        if len(chunk) == _BUFFER_BYTES:  # there may be more
            self._chunks.appendleft(self._unpacker.unconsumed_tail)
        return chunk

    def release(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.finish(self)
            self._wake()

    def release_at_end(self, seconds: float) -> None:
        """Waiting a moment for the end of a body that nobody needs lets its connection be used again."""
        if self.is_whole or self._connection is None:
            self.release()
        else:
            self._connection.abandon(self, seconds)


class Connection(asyncio.Protocol):
    """It carries one request at a time. The `on_` methods are the parser's."""

    def __init__(self, on_idle: Callable[["Connection"], None], on_lost: Callable[["Connection"], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.idle_since = 0.0
        self._on_idle = on_idle
        self._on_lost = on_lost
        self._parser: Any = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._head_bytes = 0
        self._is_reusable = True
        self._is_paused = False
        self._abandoned: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, request: bytes) -> Response:
        self._response = response = Response(self)
        self._head_bytes = 0
        self.transport.write(request)
        return response

    def data_received(self, data: bytes) -> None:
        response = self._response
        try:
            if response is None:
                raise httptools.HttpParserError
            self._parser.feed_data(data)
            if not response.status:
                self._head_bytes += len(data)
                if self._head_bytes > _MAX_HEAD_BYTES:
                    raise httptools.HttpParserError
                return
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("the server's reply was not HTTP")
            self.transport.abort()
            return
        if self._abandoned is None:
            response._wake()
        elif response.is_whole:
            response.release()

    def on_header(self, name: bytes, value: bytes) -> None:
        response = self._response
        if response is None or response.is_whole:
            raise httptools.HttpParserError  # a second response, which nobody asked for
        headers, name = response._headers, name.lower()
        headers[name] = headers[name] + b"\n" + value if name in headers else value

    def on_headers_complete(self) -> None:
        response, status = self._response, self._parser.get_status_code()
        if response is None or response.status:
            raise httptools.HttpParserError
        if status < 200:
            response._headers.clear()
            return
        response.status = status
        self._is_reusable = self._parser.should_keep_alive()
        if response._headers.get(b"content-encoding", b"").strip().lower() in (b"gzip", b"deflate"):
            response._unpacker = zlib.decompressobj(_ANY_ZLIB_HEADER)

    def on_body(self, chunk: bytes) -> None:
        if (response := self._response) is not None and self._abandoned is None:
            response._chunks.append(chunk)
            response._buffered += len(chunk)
            if response._buffered > _BUFFER_BYTES and not self._is_paused:
                self._is_paused = True
                self.transport.pause_reading()

    def on_message_complete(self) -> None:
        if (response := self._response) is not None and response.status:
            response.is_whole = True

    def resume(self) -> None:
        if self._is_paused and not self.transport.is_closing():
            self._is_paused = False
            self.transport.resume_reading()

    def abandon(self, response: Response, seconds: float) -> None:
        self._abandoned = self.loop.call_later(seconds, response.release)
        self.resume()

    def finish(self, response: Response) -> None:
        self._response = None
        if self._abandoned is not None:
            self._abandoned.cancel()
            self._abandoned = None
        # A server may answer before it has read the whole request.
        if response.is_whole and self._is_reusable and not self.transport.get_write_buffer_size():
            if self._is_paused:
                self.resume()
            self._on_idle(self)
        else:
            self.transport.abort()

    def _fail(self, cause: str) -> None:
        self._is_reusable = False
        if (response := self._response) is not None:
            response.failure = response.failure or cause
            response._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        response = self._response
        if exc is None and response is not None and response.status and response.failure is None:
            # A body with no stated length ends with its connection.
            response.is_whole |= response._headers.keys().isdisjoint((b"content-length", b"transfer-encoding"))
        self._fail("the server closed the connection without a response")
        self._parser = None
        self._on_lost(self)
