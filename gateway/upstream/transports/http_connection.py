"""One HTTP/1.1 connection to a server, parsed by llhttp.

aiohttp's client would cost as much processor time as all the rest of a call, for features that are not used here.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import httptools

from gateway.exchange.faults import UnknownOutcome
from gateway.upstream.transports.unpacking import Unpacker, unpacker_for

# For headers, trailers and chunk extensions: what may arrive in a row without being body.
_MAX_FRAMING_BYTES = 256 * 1024
# Reading pauses while this much waits for its reader.
_BUFFER_BYTES = 512 * 1024
# The server would drop an idle connection before the pool does, and so could race with a request.
_IMPATIENT = re.compile(rb"timeout=[01]\b")
# A body usually ends just after the part that was wanted.
_LINGER_SECONDS = 1.0


class StreamCut(UnknownOutcome):
    def __init__(self) -> None:
        super().__init__("the server's stream ended without a response")


class Response:
    """`release` must be called, at the end of the body or to hang up.

    Its connection calls `begin`, `add` and `wake`, and sets `is_whole` and `failure`.
    """

    __slots__ = ("_chunks", "_connection", "_headers", "_unpacker", "_waiter", "failure", "is_whole", "status")

    _headers: dict[bytes, bytes]

    def __init__(self, connection: "Connection") -> None:
        # 0 until the headers have come.
        self.status = 0
        self.is_whole = False
        # Why no more will come, if the response is not whole.
        self.failure: str | None = None
        self._connection: Connection | None = connection
        self._chunks: deque[bytes] = deque()
        self._unpacker: Unpacker | None = None
        self._waiter: asyncio.Future[None] | None = None

    def begin(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status = status
        self._headers = headers
        if b"content-encoding" in headers:
            self._unpacker = unpacker_for(headers[b"content-encoding"])

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def header(self, name: bytes) -> str | None:
        """`name` is in lower case. The values of a repeated header come on a line each."""
        value = self._headers.get(name)
        return None if value is None else value.decode(errors="surrogateescape").strip()

    def changed(self) -> "asyncio.Future[None]":
        assert self._connection is not None
        self._waiter = self._connection.loop.create_future()
        return self._waiter

    def whole_body(self) -> bytes | None:
        """The rest of the body if it has all arrived and is not compressed, which is the usual case."""
        if not self.is_whole or self._unpacker is not None:
            return None
        body = b"".join(self._chunks)
        self._chunks.clear()
        return body

    async def read(self) -> bytes:
        """The next part of the body; empty at its end."""
        unpacker = self._unpacker
        while True:
            if unpacker is not None and unpacker.has_more:
                await asyncio.sleep(0)  # a small body can unpack for seconds, and other calls must go on
                if chunk := unpacker.unpack(b""):
                    return chunk
            elif self._chunks:
                chunk = self._chunks.popleft()
                if chunk := chunk if unpacker is None else unpacker.unpack(chunk):
                    return chunk
            elif self.is_whole and (unpacker is None or not unpacker.is_unfinished):
                return b""
            elif self.is_whole or self.failure is not None or self._connection is None:
                raise StreamCut
            else:
                self._connection.resume()
                await self.changed()

    def release(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.finish(self)
            self.wake()

    def release_at_end(self, seconds: float = _LINGER_SECONDS) -> None:
        """Waiting a moment for the end of a body that nobody needs lets its connection be used again."""
        if self.is_whole or self.failure is not None or self._connection is None:
            self.release()
        else:
            self._connection.abandon(self, seconds)


class Connection(asyncio.Protocol):
    """It carries one request at a time. The `on_` methods are the parser's."""

    def __init__(self, on_idle: Callable[["Connection"], None], on_lost: Callable[["Connection"], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.idle_since = 0.0
        # False from the first sign that it could not carry another request.
        self.is_usable = True
        self._on_idle = on_idle
        self._on_lost = on_lost
        self._parser: Any = httptools.HttpResponseParser(self)
        # Small servers do both, and neither leaves a doubt about where a response ends.
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True)
        self._response: Response | None = None
        # None once they are the response's, so that trailers cannot pass for headers.
        self._headers: dict[bytes, bytes] | None = None
        self._framing_bytes = 0
        self._unread_bytes = 0
        self._is_paused = False
        self._abandoned: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, request: bytes) -> Response:
        self._response = response = Response(self)
        self._framing_bytes = self._unread_bytes = 0
        self.transport.write(request)
        return response

    def data_received(self, data: bytes) -> None:
        if (response := self._response) is None or response.failure is not None:
            self.hang_up("the server spoke out of turn")
            return
        self._framing_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.hang_up("the server's reply was not HTTP")
            return
        if self._framing_bytes > _MAX_FRAMING_BYTES:
            self.hang_up(f"the server's headers are longer than {_MAX_FRAMING_BYTES // 1024} KiB")
        elif self._abandoned is None:
            response.wake()
        elif response.is_whole:
            response.release()

    def on_message_begin(self) -> None:
        # Even the first byte of a second response must not stay in the parser, for the next request to find.
        if self._response is None or self._response.status:
            raise httptools.HttpParserError
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if (headers := self._headers) is not None:
            name = name.lower()
            headers[name] = headers[name] + b"\n" + value if name in headers else value

    def on_headers_complete(self) -> None:
        response, headers, status = self._response, self._headers, self._parser.get_status_code()
        if response is None or headers is None or status < 100 or status == 101:
            raise httptools.HttpParserError
        if status < 200:
            return
        self._headers = None
        self._framing_bytes = 0
        if not self._parser.should_keep_alive() or (
            b"keep-alive" in headers and _IMPATIENT.search(headers[b"keep-alive"])
        ):
            self.is_usable = False
        response.begin(status, headers)

    def on_body(self, chunk: bytes) -> None:
        if (response := self._response) is None or not response.status:
            raise httptools.HttpParserError
        self._framing_bytes = 0
        if self._abandoned is None:
            response.add(chunk)
            self._unread_bytes += len(chunk)
            if self._unread_bytes > _BUFFER_BYTES and not self._is_paused:
                self._is_paused = True
                self.transport.pause_reading()

    def on_message_complete(self) -> None:
        if (response := self._response) is not None and response.status:
            response.is_whole = True

    def resume(self) -> None:
        """Nothing that has arrived waits for a reader any more."""
        self._unread_bytes = 0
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
        if response.is_whole and self.is_usable and not self.transport.get_write_buffer_size():
            if self._is_paused:
                self.resume()
            self._on_idle(self)
        else:
            self.hang_up("its reader left")

    def hang_up(self, cause: str) -> None:
        self._fail(cause)
        if self._parser is not None:
            self.transport.abort()

    def _fail(self, cause: str) -> None:
        self.is_usable = False
        if (response := self._response) is not None:
            response.failure = response.failure or cause
            response.wake()

    def eof_received(self) -> None:
        # `connection_lost` would wait for the rest of the request to be written, or for the goodbye of TLS.
        self._end(is_orderly=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(is_orderly=exc is None)
        self._parser = None
        self._on_lost(self)

    def _end(self, *, is_orderly: bool) -> None:
        response = self._response
        if is_orderly and response is not None and response.status and response.failure is None:
            # A body with no stated length ends with its connection.
            is_chunked = "chunked" in (response.header(b"transfer-encoding") or "").lower()
            response.is_whole |= not is_chunked and response.header(b"content-length") is None
        self._fail("the server closed the connection without a response")
