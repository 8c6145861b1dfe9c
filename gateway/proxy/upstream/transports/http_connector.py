"""aiohttp's connection pools, made to say whether a failed request may have reached the server."""

import asyncio
import contextlib
import errno
import fcntl
import re
import select
import socket
import ssl
import struct
import termios
import time
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

from gateway.auth.proxies import why_unreachable
from gateway.core.exchange.faults import NotDelivered, UnknownOutcome, refused_while_closing
from gateway.limits.descriptors import NO_CONNECTION_LEFT, descriptor_limits

# A parked call's streams are silent for minutes. These probes notice a vanished server within a minute, and keep
# NAT gateways from forgetting the connection. macOS has another name for the first option.
_KEEP_ALIVE_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_ANNOUNCED_IDLE_TIMEOUT = re.compile(r"\btimeout\s*=\s*([0-9]{1,9})", re.IGNORECASE)
_ADVICE: dict[type, str] = {
    aiohttp.ClientHttpProxyError: "Check upstream.proxy and the proxy variables.",
    aiohttp.ClientProxyConnectionError: "Check that the proxy is running.",
    aiohttp.ClientConnectorCertificateError: "See upstream.tls.ca_file.",
}
# aiohttp tells the factory of sockets nothing about the request that a socket is for.
sends_new_work: ContextVar[bool] = ContextVar("sends_new_work", default=False)


class ReusedConnectionClosed(UnknownOutcome):
    """The server probably dropped an idle connection, but it may also have acted first. Nothing tells which."""

    def __init__(self) -> None:
        super().__init__(
            "the server closed the connection without a response (if that recurs after pauses, set "
            "timeouts.idle_connection below the server's keep-alive time)"
        )


class ServerConnector(aiohttp.BaseConnector):
    """The connections to one server. There is no cap here, because sessions and calls have their own."""

    def __init__(self, place: str, idle_seconds: float, **options: Any) -> None:
        """`place` names the server in errors."""
        super().__init__(limit=0, keepalive_timeout=idle_seconds or None, force_close=not idle_seconds, **options)
        self._place = place
        self._announced_idle_seconds: float | None = None
        self._opened: WeakSet[ResponseHandler] = WeakSet()
        self._idle_since: WeakKeyDictionary[ResponseHandler, float] = WeakKeyDictionary()
        self._sent_on_reused: set[aiohttp.ClientRequest] = set()

    async def connect(
        self, req: aiohttp.ClientRequest, traces: list[Any], timeout: aiohttp.ClientTimeout
    ) -> Connection:
        """No byte of the request has been written yet, so every failure here means "not delivered"."""
        while True:
            try:
                connection = await super().connect(req, traces, timeout)
            except (aiohttp.ClientError, OSError, UnicodeError) as error:
                raise refused_while_closing() if self.closed else self._unreachable(error) from None
            protocol = connection.protocol
            assert protocol is not None
            if protocol in self._idle_since:
                if not self._can_reuse(protocol):
                    connection.close()
                    continue
                self._sent_on_reused.add(req)
            elif protocol.closed is not None:
                self._opened.add(protocol)
                # `Response` watches this future. Taking its error keeps asyncio from logging every reset.
                protocol.closed.add_done_callback(lambda closed: closed.cancelled() or closed.exception())
            connection.add_callback(partial(self._note_release, protocol))
            return connection

    async def close(self, *, abort_ssl: bool = False) -> None:
        for protocol in list(self._opened):
            protocol.abort()  # closing would wait for a server that has stopped reading
        await super().close(abort_ssl=abort_ssl)

    def _can_reuse(self, protocol: ResponseHandler) -> bool:
        # aiohttp would take what a server says to an idle connection, such as a 408, for the next request's response.
        if protocol.should_close or protocol.transport is None:
            return False
        idle_seconds = time.monotonic() - self._idle_since[protocol]
        if self._announced_idle_seconds is not None and idle_seconds >= self._announced_idle_seconds - 1:
            return False
        # A busy event loop may not have seen yet that the server hung up.
        poll = select.poll()
        poll.register(protocol.transport.get_extra_info("socket").fileno(), select.POLLIN)
        return not poll.poll(0)

    def _note_release(self, protocol: ResponseHandler) -> None:
        self._idle_since[protocol] = time.monotonic()
        if protocol.transport is None:
            return
        if _drops_undelivered_bytes(protocol.transport) or protocol.transport.get_write_buffer_size():
            protocol.abort()  # the server has not read the whole request, and closing would wait until it does

    async def send_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """A middleware. aiohttp repeats a GET or a DELETE after its own errors, but not after a `Fault`."""
        try:
            response = await send(request)
        except aiohttp.ClientResponseError:
            raise UnknownOutcome("the server's reply was not HTTP that the gateway can read") from None
        except (aiohttp.ClientError, OSError):
            if self.closed:
                raise UnknownOutcome("the gateway shut down before the server answered") from None
            if request in self._sent_on_reused:
                raise ReusedConnectionClosed from None
            raise UnknownOutcome("the server closed the connection without a response") from None
        finally:
            self._sent_on_reused.discard(request)
        if announced := _ANNOUNCED_IDLE_TIMEOUT.search(response.headers.get("Keep-Alive", "")):
            self._announced_idle_seconds = int(announced[1])
        return response

    def _unreachable(self, error: Exception) -> NotDelivered:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            return NotDelivered("connection_limit", NO_CONNECTION_LEFT, status=503, headers={"Retry-After": "1"})
        if isinstance(error, TimeoutError):
            cause = "no connection within timeouts.connect"
        else:
            cause = why_unreachable(error) or f"the connection failed with {type(error).__name__}"
        advice = _ADVICE.get(type(error), "Check that it is running.")
        return NotDelivered("upstream_unreachable", f"Cannot reach the server at {self._place}: {cause}. {advice}")


def _drops_undelivered_bytes(transport: asyncio.Transport) -> bool:
    """Returns whether the kernel holds bytes that the server has not acknowledged, and has closing drop them.

    It would go on sending them otherwise. A request that was given up in a network partition would run when it heals.
    """
    opened = transport.get_extra_info("socket")
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it has closed, or this is not Linux
        if any(fcntl.ioctl(opened.fileno(), termios.TIOCOUTQ, bytes(4))):
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return True
    return False


class _TcpConnector(ServerConnector, aiohttp.TCPConnector):
    """It takes a name's addresses in turn, and starts on the next when one is slow to answer."""


class _UnixConnector(ServerConnector, aiohttp.UnixConnector):
    pass


def connector_for(place: str, idle_seconds: float, tls: ssl.SSLContext | None, path: Path | None) -> ServerConnector:
    """With a `path`, the server is at that Unix socket."""
    if path is not None:
        return _UnixConnector(f"unix:{path}", idle_seconds, path=str(path))
    return _TcpConnector(place, idle_seconds, ssl=tls or True, socket_factory=_socket_with_keep_alive)


def _socket_with_keep_alive(address: aiohttp.AddrInfoType) -> socket.socket:
    opened = socket.socket(*address[:3])
    if sends_new_work.get() and opened.fileno() >= descriptor_limits().new_work:
        opened.close()
        raise OSError(errno.EMFILE, "The descriptors that are left are for answers")
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE_OPTIONS.items():
        with contextlib.suppress(AttributeError, OSError):
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened
