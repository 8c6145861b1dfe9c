"""An HTTP server on one address."""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
from collections.abc import Awaitable, Callable

from aiohttp import web

from gateway.config.listener import HttpSettings
from gateway.config.values import ConfigError, HostPort
from gateway.exchange.background import spawn
from gateway.listeners.http_io import IS_LAST

_Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# Bearer tokens outgrow aiohttp's 8 KiB.
_MAX_HEADER_BYTES = 64 * 1024
_BACKLOG = 4096
_SHUTDOWN_SECONDS = 1.0

# aiohttp logs a malformed request with a traceback and its raw bytes, which may hold credentials.
_quiet = logging.Logger("aiohttp.server", logging.CRITICAL)


class _AiohttpServer(web.Server):
    """Has the kernel drop a peer that takes no data. That needs no timer, and sees beneath the buffers of TLS."""

    def __init__(self, handler: _Handler, settings: HttpSettings) -> None:
        super().__init__(
            handler,
            keepalive_timeout=settings.idle_timeout,
            handler_cancellation=True,
            access_log=None,
            logger=_quiet,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )
        self._write_timeout = settings.write_timeout

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if (connection := transport.get_extra_info("socket")) is not None and hasattr(socket, "TCP_USER_TIMEOUT"):
            milliseconds = max(1, min(int(self._write_timeout * 1000), 2**31 - 1))
            with contextlib.suppress(OSError):  # the peer has already gone
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


class HttpServer:
    """Listens on one address, and can stop accepting connections without cutting those that it has."""

    def __init__(self, handler: _Handler, settings: HttpSettings | None = None) -> None:
        self.posts_under_way = 0
        self._handler = handler
        self._server = _AiohttpServer(self._serve, settings or HttpSettings())
        self._listener: asyncio.Server | None = None
        self._tls: ssl.SSLContext | None = None

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        is_post = request.method == "POST"
        self.posts_under_way += is_post
        if self._listener is None:
            request[IS_LAST] = True
        try:
            response = await self._handler(request)
        finally:
            self.posts_under_way -= is_post
        if self._listener is None and not response.prepared:
            response.force_close()  # so that the client's next request goes to another replica
        return response

    async def start(self, address: HostPort, flag: str, tls: ssl.SSLContext | None = None) -> HostPort:
        """Returns the address with its real port."""
        self._tls = tls
        try:
            loop = asyncio.get_running_loop()
            self._listener = await loop.create_server(self._server, *address, backlog=_BACKLOG, ssl=tls)
        except OSError as error:
            cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else error.strerror
            raise ConfigError(f"cannot listen on {address}: {cause}. Choose another address with {flag}.") from None
        return HostPort(address.host, self._listener.sockets[0].getsockname()[1])

    def stop_accepting(self) -> None:
        """New connections are refused, which any load balancer may safely try elsewhere. Requests under way go on."""
        listener, self._listener = self._listener, None
        if listener is None:
            return
        # Closing would reset the connections that the kernel has already accepted, so take those first.
        copies = [socket.socket(fileno=os.dup(listening.fileno())) for listening in listener.sockets]
        listener.close()
        loop = asyncio.get_running_loop()
        for copy in copies:
            with copy, contextlib.suppress(OSError):
                copy.setblocking(False)
                while True:
                    spawn(loop.connect_accepted_socket(self._server, copy.accept()[0], ssl=self._tls))

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None
        await asyncio.sleep(0)
        self._server.pre_shutdown()
        await self._server.shutdown(_SHUTDOWN_SECONDS)
