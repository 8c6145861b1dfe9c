"""The connections to one origin. There is no cap here, because sessions and calls have theirs."""

import asyncio
import socket
import ssl

from yarl import URL

from gateway.exchange.faults import NotDelivered
from gateway.upstream.transports.http_connection import Connection

# Below the two seconds after which the most impatient common servers drop an idle connection. A request that races
# with that drop has an unknown outcome, and cannot be sent again.
_IDLE_SECONDS = 1.5
# An address that does not answer must not use up the time of the others.
_LEAST_SECONDS_PER_ADDRESS = 1.0
_SHUT_DOWN = "the gateway shut down before the server answered"


class ConnectionPool:
    def __init__(self, url: URL, tls: ssl.SSLContext | None, timeout: float) -> None:
        assert url.raw_host is not None and url.port is not None
        self._host, self._port = url.raw_host, url.port
        # Without the parts that can hold secrets.
        self._place = str(url.with_user(None).origin())
        self._tls = (tls or ssl.create_default_context()) if url.scheme == "https" else None
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._open: set[Connection] = set()
        # The most recently used last.
        self._idle: dict[Connection, None] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._good_address: object = None
        self._is_closed = False

    def take_idle(self) -> Connection | None:
        while self._idle:
            connection, _ = self._idle.popitem()
            is_fresh = self._loop.time() - connection.idle_since < _IDLE_SECONDS
            if is_fresh and connection.is_usable and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        return None

    async def connect(self) -> Connection:
        self._check_open()
        try:
            async with asyncio.timeout(self._timeout):
                connection = await self._connect()
        except TimeoutError:
            cause = "no connection within timeouts.connect"
        except ssl.SSLCertVerificationError as error:
            cause = f"its certificate was refused: {error}"
        except ConnectionRefusedError:
            cause = "connection refused"
        except (OSError, UnicodeError) as error:
            cause = str(error) or "the connection was reset"
        else:
            if self._is_closed:
                connection.hang_up(_SHUT_DOWN)
            self._check_open()
            self._open.add(connection)
            return connection
        advice = "Check that it is running."
        raise NotDelivered("upstream_unreachable", f"Cannot reach the server at {self._place}: {cause}. {advice}")

    def _check_open(self) -> None:
        if self._is_closed:
            raise NotDelivered("shutting_down", "The gateway is shutting down.", status=503)

    async def _connect(self) -> Connection:
        found = await self._loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        *others, last = sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=self._is_untried)
        for address in others:
            try:
                async with asyncio.timeout(max(_LEAST_SECONDS_PER_ADDRESS, self._timeout / (len(others) + 1))):
                    return await self._connect_to(address)
            except ssl.SSLError:
                raise
            except OSError:
                continue
        return await self._connect_to(last)

    def _is_untried(self, address: str) -> bool:
        return address != self._good_address

    async def _connect_to(self, address: str) -> Connection:
        transport, connection = await self._loop.create_connection(
            lambda: Connection(self._give_back, self._forget),
            address,
            self._port,
            ssl=self._tls,
            server_hostname=self._host.rstrip(".") if self._tls else None,
        )
        if transport.is_closing() or not connection.is_usable:
            raise ConnectionResetError
        # A parked call's streams are silent for minutes, and a server that vanished would otherwise never show.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._good_address = address
        return connection

    def _give_back(self, connection: Connection) -> None:
        connection.idle_since = self._loop.time()
        self._idle[connection] = None
        if self._sweep is None:
            self._sweep = self._loop.call_later(_IDLE_SECONDS, self._close_idle)

    def _forget(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)

    def _close_idle(self) -> None:
        oldest = self._loop.time() - _IDLE_SECONDS
        for connection in [connection for connection in self._idle if connection.idle_since <= oldest]:
            del self._idle[connection]
            connection.transport.close()
        self._sweep = self._loop.call_later(_IDLE_SECONDS, self._close_idle) if self._idle else None

    async def close(self) -> None:
        self._is_closed = True
        if self._sweep is not None:
            self._sweep.cancel()
        for connection in list(self._open):
            connection.hang_up(_SHUT_DOWN)
        await asyncio.sleep(0)
