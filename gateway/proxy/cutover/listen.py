"""A modern client's listen stream, which stays open while its server is exchanged."""

import asyncio

from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Channel, Question
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.cutover.backend import Backend


class MovableListen:
    """It is also the stream's channel, so that the client gets one acknowledgement only."""

    def __init__(self, backend: Backend, channel: Channel) -> None:
        self.backend = backend
        self._channel = channel
        self._is_acknowledged = self._is_moving = False
        self._task = asyncio.current_task()

    async def run(self, call: Call) -> Outcome:
        assert self._task is not None
        while True:
            try:
                return await self.backend.run(call, self)
            except asyncio.CancelledError:
                if not self._is_moving or self._task.uncancel():
                    raise
                self._is_moving = False

    def move_to(self, backend: Backend) -> None:
        assert self._task is not None
        if backend is not self.backend:
            self.backend = backend
            if not self._is_moving:
                self._is_moving = self._task.cancel()

    def notify(self, method: str, params: Json) -> None:
        if method != mcp.ACKNOWLEDGED or not self._is_acknowledged:
            self._is_acknowledged |= method == mcp.ACKNOWLEDGED
            self._channel.notify(method, params)
            return
        # Anything may be different on the new server.
        honoured = jsonrpc.object_at(params, "notifications")
        for flag, (_, changed) in mcp.LIST_CHANGES.items():
            if honoured.get(flag):
                self._channel.notify(changed, {})
        for uri in uris if isinstance(uris := honoured.get(mcp.RESOURCE_SUBSCRIPTIONS), list) else ():
            self._channel.notify(mcp.RESOURCE_UPDATED, {"uri": uri})

    def ask(self, question: Question) -> None:
        self._channel.ask(question)
