"""Picks up a request that a dead replica had open on a legacy server, without sending it again."""

import asyncio
from collections.abc import Awaitable, Mapping

from gateway.core.exchange.call import Call, Server
from gateway.core.exchange.conversation import LossCause
from gateway.core.exchange.faults import UnknownOutcome
from gateway.core.exchange.question import Channel
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.legacy.connection import LegacyConnection
from gateway.proxy.upstream.legacy.session import LegacyRoute, LegacySession
from gateway.proxy.upstream.pool import Use
from gateway.proxy.upstream.transports.streamable import StreamableLink

# A server attaches a resumed stream only after its headers have gone out, and drops what it sends in between.
_ATTACH_SECONDS = 0.05


async def adopt(route: LegacyRoute, call: Call, channel: Channel, point: Json) -> LegacyConnection:
    """`point` is what the dead replica's connection said of its request."""
    session = await route.target.pool.acquire(
        ("adopted", point["session"]), call.caller.id, Use.BESIDE_OTHERS, lambda: _AdoptedSession(route, call, point)
    )
    return _AdoptedConnection(session, call, channel, point)


class _AdoptedSession(LegacySession):
    """It serves only the calls that are taken over."""

    def __init__(self, route: LegacyRoute, call: Call, point: Json) -> None:
        super().__init__(route, call, {"capabilities": {}})
        # Its other calls may be running or be taken over elsewhere, so it is ended only when it has been idle.
        has_other_calls = point["has_other_calls"]
        self.is_disposable = self.router.trusts_candidates = not has_other_calls
        self._point = point

    @property
    def holds_conversation(self) -> bool:
        return not self.is_disposable

    def on_retired(self, cause: LossCause | None) -> None:
        """Its conversations have moved on to other sessions, so nobody is told."""

    async def open(self) -> None:
        if self.target.http is None:
            raise UnknownOutcome("the replica that held the call is gone, and this one has another upstream")
        point = self._point
        self.link = link = StreamableLink(self.target.http, self, self.target.clock)
        link.session_id, link.has_session, link.revision = point["session"], True, point["revision"]
        link.cookies.restore(point["cookies"])
        self.server = Server("legacy", point["revision"], point["description"])


class _AdoptedConnection(LegacyConnection):
    """In place of sending the call's request, it resumes that request's stream."""

    def __init__(self, session: LegacySession, call: Call, channel: Channel, point: Json) -> None:
        super().__init__(session, Use.BESIDE_OTHERS, call, channel)
        self._point = point
        self._is_picked_up = False

    def next_id(self, method: str) -> int:
        is_the_request = method == self.call.method and not self._is_picked_up
        return int(self._point["request"]) if is_the_request else super().next_id(method)

    def exchange(self, message: Json, headers: Mapping[str, str] | None) -> Awaitable[Json]:
        if message["method"] != self.call.method or self._is_picked_up:
            return super().exchange(message, headers)
        assert isinstance(self.session.link, StreamableLink)
        self._is_picked_up = True
        return self._pick_up(self.session.link, message["id"], self._point)

    async def _pick_up(self, link: StreamableLink, request_id: int, point: Json) -> Json:
        """The inherited questions come before anything newer, which may withdraw them or use the same words."""
        held: list[Json] | None = list(point["questions"])
        timer: asyncio.TimerHandle | None = None

        def receive(message: Json) -> None:
            if held is None:
                self.receive(message)
            else:
                held.append(message)

        def pass_on() -> None:
            nonlocal held
            messages, held = held or [], None
            for message in messages:
                self.receive(message)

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
