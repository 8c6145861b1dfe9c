"""An HTTP server on one address."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import web

from gateway.config.settings import HttpSettings
from gateway.config.values import ConfigError, HostPort
from gateway.proxy.listeners.connections import Acceptor, ClientConnection
from gateway.proxy.listeners.http_io import IS_IN_RESERVE, IS_LAST

_Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_BACKLOG = 4096
_SHUTDOWN_SECONDS = 1.0
_ADMIN_SETTINGS = HttpSettings(max_connections=64)


class HttpServer:
    """Listens on one address, and can stop accepting connections without cutting those that it has."""

    def __init__(self, handler: _Handler, settings: HttpSettings | None = None) -> None:
        """Without `settings` it is an admin port, which has few connections and is served even when the rest is not."""
        self.posts_under_way = 0
        self._handler = handler
        self._server = web.Server(self._serve, handler_cancellation=True)
        self._acceptor = Acceptor(self._server, settings or _ADMIN_SETTINGS, is_privileged=settings is None)

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        connection, is_post = cast(ClientConnection, request.protocol), request.method == "POST"
        self._acceptor.mark_busy(connection)
        self.posts_under_way += is_post
        if self._is_last(connection):
            request[IS_LAST], request[IS_IN_RESERVE] = True, connection.is_in_reserve
        try:
            response = await self._handler(request)
        finally:
            self.posts_under_way -= is_post
            self._acceptor.mark_idle(connection)
        if self._is_last(connection) and not response.prepared:
            response.force_close()
        return response

    def _is_last(self, connection: ClientConnection) -> bool:
        """During a drain, the client's next request should go to another replica."""
        return connection.is_in_reserve or not self._acceptor.is_accepting

    async def start(self, address: HostPort, flag: str, tls: ssl.SSLContext | None = None) -> HostPort:
        """Returns the address with its real port."""
        listeners: list[socket.socket] = []
        try:
            listeners = await bind(address)
            for listener in listeners:
                listener.listen(_BACKLOG)
        except OSError as error:
            for listener in listeners:
                listener.close()
            cause = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else error.strerror
            raise ConfigError(f"cannot listen on {address}: {cause}. Choose another address with {flag}.") from None
        self._acceptor.start(listeners, tls)
        return HostPort(address.host, listeners[0].getsockname()[1])

    def stop_accepting(self) -> None:
        """New connections are refused, which any load balancer may safely try elsewhere. Requests under way go on."""
        self._acceptor.stop(takes_queued=True)

    async def close(self) -> None:
        self._acceptor.stop(takes_queued=False)
        await asyncio.sleep(0)
        self._server.pre_shutdown()
        await self._server.shutdown(_SHUTDOWN_SECONDS)


async def bind(address: HostPort) -> list[socket.socket]:
    """A socket for each of the host's addresses that this machine has, all on one port. `::` takes IPv4 too."""
    found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    bound: list[socket.socket] = []
    failure = OSError(errno.EADDRNOTAVAIL, "")
    for family, _, _, _, (host, port, *scope) in dict.fromkeys(found):
        try:
            bound.append(_bound_socket(family, (host, bound[0].getsockname()[1] if bound else port, *scope)))
        except OSError as error:
            failure = error
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                while bound:
                    bound.pop().close()
                break
    if not bound:
        raise failure
    return bound


def _bound_socket(family: int, address: tuple[object, ...]) -> socket.socket:
    opened = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        opened.setblocking(False)
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        opened.bind(address)
    except OSError:
        opened.close()
        raise
    return opened
