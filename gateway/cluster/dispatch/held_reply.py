"""Serves a request, but keeps its response back until the store has heard what it changed."""

import asyncio
from collections.abc import Callable, Mapping

from gateway.core.exchange.reply import Endpoint, Incoming, Reply


class HeldReply:
    """Events pass at once. The last message waits for `release`."""

    def __init__(self, reply: Reply) -> None:
        self.on_hang_up: Callable[[], object] | None = None
        self.on_stream: Callable[[], object] | None = None
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.headers: Mapping[str, str] | None = None
        self.release: Callable[[], None] = lambda: None
        self.start_stream = reply.start_stream
        self.send = reply.send
        self._reply = reply

    def finish(
        self,
        data: bytes | None,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        event_id: str | None = None,
    ) -> None:
        if not self.finished.done():
            self.headers, self.release = headers, lambda: self._reply.finish(data, status, headers, event_id)
            self.finished.set_result(None)


async def serve_held(endpoint: Endpoint, incoming: Incoming, reply: Reply) -> HeldReply:
    """Returns when the response is ready. Cancelling it is a hang-up."""
    held = HeldReply(reply)
    endpoint.handle(incoming, held)
    try:
        await held.finished
    except asyncio.CancelledError:
        if held.on_hang_up is not None:
            held.on_hang_up()
        raise
    return held
