"""Picks up a request that a dead replica had open on a legacy server, without sending it again."""

import asyncio
from collections.abc import Awaitable, Mapping

from gateway.exchange.call import Call, Server
from gateway.exchange.faults import UnknownOutcome
from gateway.exchange.question import Channel
from gateway.upstream.legacy.handshake import Dialer
from gateway.upstream.legacy.lease import Lease
from gateway.upstream.legacy.session import Session
from gateway.upstream.pool import Use
from gateway.upstream.target import Target
from gateway.upstream.transports.request_ids import is_unique
from gateway.upstream.transports.streamable import StreamableLink
from gateway.wire.codec import Json

# A server attaches a resumed stream only after its headers have gone out, and drops what it sends in between.
_ATTACH_SECONDS = 0.05


async def adopt(target: Target, dialer: Dialer, call: Call, channel: Channel) -> Lease:
    assert call.resume_from is not None
    if not is_unique(call.resume_from["request"]):
        raise UnknownOutcome("the older replica that held the call is gone, and its stream cannot be resumed safely")
    session = await target.pool.acquire(call, call.caller.id, Use.LEASE, lambda: _AdoptedSession(target, dialer, call))
    return _AdoptedLease(session, Use.LEASE, call, channel, can_be_asked=True)


class _AdoptedSession(Session):
    """It serves that one call, and is then closed."""

    def __init__(self, target: Target, dialer: Dialer, call: Call) -> None:
        super().__init__(target, dialer, call, {}, lambda *change: None)
        assert call.resume_from is not None
        self.is_disposable = True
        self._point = call.resume_from

    async def open(self) -> None:
        if self.target.http is None:
            raise UnknownOutcome("the replica that held the call is gone, and this one has another upstream")
        point = self._point
        self.link = link = StreamableLink(self.target.http, self, self.target.clock, self.target.settings.sessions)
        link.session_id, link.has_session, link.revision = point["session"], True, point["revision"]
        link.cookies.restore(point["cookies"])
        self.server = Server("legacy", point["revision"], point["description"])


class _AdoptedLease(Lease):
    _is_picked_up = False

    def _next_id(self, method: str) -> int:
        assert self.call.resume_from is not None
        is_the_request = method == self.call.method and not self._is_picked_up
        return int(self.call.resume_from["request"]) if is_the_request else super()._next_id(method)

    def _exchange(self, message: Json, headers: Mapping[str, str] | None) -> Awaitable[Json]:
        point, link = self.call.resume_from, self._link
        if message["method"] != self.call.method or self._is_picked_up:
            return super()._exchange(message, headers)
        assert point is not None and isinstance(link, StreamableLink)
        self._is_picked_up = True
        return self._pick_up(link, message["id"], point)

    async def _pick_up(self, link: StreamableLink, request_id: int, point: Json) -> Json:
        """The inherited questions come before anything newer, which may withdraw them or use the same words."""
        held: list[Json] | None = list(point["questions"])
        timer: asyncio.TimerHandle | None = None

        def receive(message: Json) -> None:
            if held is None:
                self._receive(message)
            else:
                held.append(message)

        def pass_on() -> None:
            nonlocal held
            messages, held = held or [], None
            for message in messages:
                self._receive(message)

        def on_open() -> None:
            nonlocal timer
            timer = asyncio.get_running_loop().call_later(_ATTACH_SECONDS, pass_on)

        try:
            response = await link.pick_up(request_id, point["last_event"], self.call, receive, on_open)
        finally:
            if timer is not None:
                timer.cancel()
        if held is not None:  # the server had already finished, so no question is open
            held = [message for message in held if "id" not in message]
            pass_on()
        return response
