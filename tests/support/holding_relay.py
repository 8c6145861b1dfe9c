"""A TCP relay on loopback that acts out a network partition, in which bytes are delayed rather than lost."""

import asyncio
import contextlib


class _End(asyncio.Protocol):
    """One of a relayed connection's two sockets. What it reads waits in `held` until the other can be given it."""

    def __init__(self, relay, other=None):
        self.relay, self.other, self.is_inner = relay, other, other is not None
        self.transport, self.held, self.is_lost = None, [], False

    def connection_made(self, transport):
        self.transport = transport
        self.relay.ends[self] = None
        if self.is_inner:
            self.other.other = self
            self.other.pass_on()
        else:
            self._connecting = asyncio.create_task(self._connect())

    async def _connect(self):
        with contextlib.suppress(OSError):
            opening = asyncio.get_running_loop().create_connection
            await opening(lambda: _End(self.relay, self), "127.0.0.1", self.relay.target)
            return
        self.transport.abort()
        self.relay.ends.pop(self, None)

    def data_received(self, data):
        if not self.is_inner and self.relay.cut_at is not None and self.relay.cut_at in data:
            self.relay.cut_at, self.relay.is_cut = None, True
        self.held.append(self.relay.rewrite(data) if self.is_inner else data)
        self.pass_on()

    def connection_lost(self, error):
        self.is_lost = True
        self.pass_on()

    def pass_on(self):
        if self.relay.is_cut or self.other is None:
            return
        if not self.other.transport.is_closing():
            self.other.transport.writelines(self.held)
        self.held = []
        if self.is_lost:
            # Only the sending half closes, since a reset could discard the bytes that were just passed on.
            if not self.other.transport.is_closing():
                self.other.transport.write_eof()
            self.relay.ends.pop(self, None)


class HoldingRelay:
    """While it is cut, nothing crosses. At the healing all arrives, even from a sender that has long hung up.

    `target` is a port, and `rewrite` may change what comes from there.
    """

    def __init__(self, target, rewrite=lambda data: data):
        self.target, self.rewrite, self.is_cut = target, rewrite, False
        # It cuts itself just before these bytes would reach the target.
        self.cut_at = None
        # In the order of their opening, so that the oldest bytes arrive first.
        self.ends = {}

    async def start(self, stack):
        self._server = await asyncio.get_running_loop().create_server(lambda: _End(self), "127.0.0.1", 0, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]
        stack.callback(self._close)
        return self

    @property
    def held_bytes(self):
        """What waits to go to the target."""
        return b"".join(data for end in self.ends if not end.is_inner for data in end.held)

    def cut(self):
        self.is_cut = True

    def reset_senders(self):
        """As when a firewall forgets its connections. What they had sent is still on its way."""
        for end in list(self.ends):
            if not end.is_inner:
                end.transport.abort()

    def heal(self):
        self.is_cut = False
        for end in list(self.ends):
            end.pass_on()

    def _close(self):
        self._server.close()
        for end in list(self.ends):
            end.transport.abort()
