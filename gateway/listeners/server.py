"""An HTTP server on one address."""

import logging
import os
import ssl
from collections.abc import Awaitable, Callable

from aiohttp import web

from gateway.config.values import ConfigError, HostPort

# Bearer tokens outgrow aiohttp's 8 KiB.
_MAX_HEADER_BYTES = 64 * 1024
_BACKLOG = 4096
_SHUTDOWN_SECONDS = 1.0

# aiohttp logs a malformed request with a traceback and its raw bytes, which may hold credentials.
_quiet = logging.Logger("aiohttp.server", logging.CRITICAL)


class HttpServer:
    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        self.requests_under_way = 0

        async def count(request: web.BaseRequest) -> web.StreamResponse:
            self.requests_under_way += 1
            try:
                return await handler(request)
            finally:
                self.requests_under_way -= 1

        server = web.Server(
            count,
            handler_cancellation=True,
            access_log=None,
            logger=_quiet,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=_SHUTDOWN_SECONDS)

    async def start(self, address: HostPort, flag: str, tls: ssl.SSLContext | None = None) -> HostPort:
        """Returns the address with its real port."""
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, address.host, address.port, backlog=_BACKLOG, ssl_context=tls).start()
        except OSError as error:
            cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else error.strerror
            raise ConfigError(f"cannot listen on {address}: {cause}. Choose another address with {flag}.") from None
        return HostPort(address.host, self._runner.addresses[0][1])

    async def stop_accepting(self) -> None:
        """New connections are refused, which any load balancer may safely try elsewhere. Requests under way go on."""
        for site in self._runner.sites:
            await site.stop()

    def close_idle_connections(self) -> None:
        if self._runner.server is not None:
            self._runner.server.pre_shutdown()

    async def close(self) -> None:
        if self._runner.server is not None:
            await self._runner.cleanup()
