"""A server's HTTP response, whose body is read a part at a time."""

import asyncio

import aiohttp
from aiohttp.http import HttpProcessingError

from gateway.core.exchange.faults import LimitFault, UnknownOutcome
from gateway.limits.memory import LARGE_BYTES, MemoryBudget, MemoryTurn

# A body usually ends just after the part that was wanted.
_LINGER_SECONDS = 1.0


class StreamCut(UnknownOutcome):
    def __init__(self) -> None:
        super().__init__("the server's stream ended without a response")


class Response:
    """`release` or `release_at_end` must be called."""

    def __init__(self, response: aiohttp.ClientResponse, budget: MemoryBudget | None) -> None:
        self._turn = MemoryTurn(budget)
        self.status = response.status
        self.headers = response.headers
        self._response = response
        self._body = response.content
        self._is_cut = False
        # When a body's framing is broken, aiohttp closes the connection but leaves the body's reader waiting.
        protocol = response.connection.protocol if response.connection else None
        self._disconnected = protocol.closed if protocol is not None and not self._body.is_eof() else None
        if self._disconnected is not None:
            self._disconnected.add_done_callback(self._end_unfinished_body)
            self._body.on_eof(self._stop_watching)
        elif not self._body.is_eof():
            self._end_unfinished_body()

    def _end_unfinished_body(self, disconnected: "asyncio.Future[None] | None" = None) -> None:
        if not self._body.is_eof() and self._body.exception() is None:
            self._body.set_exception(aiohttp.ClientPayloadError())

    def _stop_watching(self) -> None:
        assert self._disconnected is not None
        self._disconnected.remove_done_callback(self._end_unfinished_body)

    async def read(self, held: int = 0) -> bytes:
        """The next part of the body. It is empty at the end. `held` is the size of the caller's unfinished message."""
        try:
            if held > LARGE_BYTES or self._turn.size:
                await self._turn.wait_for_room(held)
        except LimitFault:
            raise UnknownOutcome("the gateway had no memory for the server's message (limits.memory)") from None
        if not self._is_cut:
            try:
                return await self._body.readany()
            except (aiohttp.ClientError, HttpProcessingError, OSError):
                if rest := self._take_rest():
                    return rest
        raise StreamCut

    def _take_rest(self) -> bytes:
        """What arrived before a failure may hold a call's result, but aiohttp hides it until the failure is cleared."""
        if self._is_cut:
            return b""
        self._is_cut = True
        self._body.set_exception(None)  # type: ignore[arg-type]
        return self._body.read_nowait()

    def release(self) -> None:
        """Hangs up, unless the whole body has arrived."""
        self._is_cut = True
        self._turn.end()
        self._response.close()

    def release_at_end(self, seconds: float = _LINGER_SECONDS) -> None:
        """Waiting a moment for the end of a body that nobody needs lets its connection be used again."""
        self._turn.end()
        if not self._body.is_eof():
            self._body.on_eof(asyncio.get_running_loop().call_later(seconds, self.release).cancel)
