"""Sends each request to a random replica, over TLS connections that are kept alive."""

import asyncio
import contextlib
import random
from collections import defaultdict

from benchmarks.bench.http import Connection
from benchmarks.soak.replicated.trace import trace

_JSON = b"Accept: application/json, text/event-stream\r\nContent-Type: application/json\r\n"


class ReplicaConnection(Connection):
    """It takes any verb, and notes event ids."""

    last_event_id = None

    @property
    def is_open(self):
        return not self._transport.is_closing() and not self._lost

    def send(self, verb, path, headers, body):
        self.head, self.last_event_id = b"", None
        start = b"%s %s HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n" % (verb, path.encode(), len(body))
        self._transport.write(b"%s%s\r\n%s" % (start, headers if b"Content-Type" in headers else _JSON + headers, body))

    def _read_events(self):
        *events, rest = bytes(self._body).split(b"\n\n")
        self._body[:] = rest
        for event in events:
            fields = dict(line.partition(b":")[::2] for line in event.split(b"\n"))
            self.last_event_id = fields.get(b"id", b"").strip() or self.last_event_id
            if data := fields.get(b"data", b"").strip():
                self._messages.append(data)


class Balancer:
    """`ports` are those of the replicas that listen. A frozen one stays among them."""

    def __init__(self, ports, trust, seed):
        self._ports, self._trust, self._rng, self._idle = ports, trust, random.Random(seed), defaultdict(list)

    async def _connect(self):
        while True:
            idle = self._idle[port := self._rng.choice(self._ports)]
            while idle:
                if (connection := idle.pop()).is_open:
                    return port, connection
            with contextlib.suppress(OSError):  # nothing was sent, so another replica can have the request
                opening = asyncio.get_running_loop().create_connection
                return port, (await opening(ReplicaConnection, "127.0.0.1", port, ssl=self._trust))[1]

    @contextlib.asynccontextmanager
    async def request(self, sender, verb, path, headers, body=b""):
        """Gives the connection, whose response must be read to its end."""
        port, connection = await self._connect()
        try:
            trace.debug("%s sends to %d: %s %s %s", sender, port, verb, path, body)
            connection.send(verb, path, headers, body)
            yield connection
        except BaseException as error:
            trace.debug("%s lost %d: %r", sender, port, error)
            connection.close()
            raise
        trace.debug("%s has %s from %d", sender, connection.head[9:12], port)
        self._idle[port].append(connection)

    def close(self):
        for idle in self._idle.values():
            for connection in idle:
                connection.close()
