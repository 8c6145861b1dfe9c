"""Keeps a legacy client told of changes: one listen stream upstream, opened again when it drops."""

import asyncio
import contextlib
from collections.abc import Callable

from gateway.core.background import spawn
from gateway.core.clock import Clock, back_off
from gateway.core.exchange.call import Call, ClientSession
from gateway.core.exchange.faults import Fault, NotDelivered, Stale
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Upstream
from gateway.core.exchange.question import Channel, Question
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json

# A stream that lasted this long was not refused.
_HEALTHY_SECONDS = 10.0
_MAX_PAUSE_SECONDS = 30.0


class _ListenChannel:
    """The channel of one listen stream. It keeps the server's acknowledgement, and passes the rest on."""

    def __init__(self, channel: Channel) -> None:
        self.honoured: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._channel = channel

    def notify(self, method: str, params: Json) -> None:
        if method != mcp.ACKNOWLEDGED:
            self._channel.notify(method, params)
        elif not self.honoured.done():
            self.honoured.set_result(jsonrpc.object_at(params, "notifications"))

    def ask(self, question: Question) -> None:
        self._channel.ask(question)


class Feed:
    """Passes a server's change notifications to one legacy client, through a listen stream that it keeps open.

    It is also the session's channel, so that it sees every change of the tool list.
    """

    def __init__(
        self,
        upstream: Upstream,
        opening: Call,
        channel: Channel,
        clock: Clock,
        timeout: float,
        on_tools_changed: Callable[[], None],
    ) -> None:
        assert opening.session is not None
        # What the client was told that the server can do.
        self.capabilities: Json = {}
        self._upstream = upstream
        self._opening = opening
        self._session = opening.session
        self._channel = channel
        self._clock = clock
        self._timeout = timeout
        self._on_tools_changed = on_tools_changed
        self._turn = asyncio.Lock()
        self._listening: asyncio.Task[Outcome] | None = None
        self._reopening: asyncio.Task[None] | None = None
        self._opened_at = 0.0
        self._failures = 0
        self._session.on_close.append(self._stop)

    @staticmethod
    def of(session: ClientSession) -> "Feed":
        assert isinstance(session.feed, Feed)  # the bridge put it there during `initialize`
        return session.feed

    def notify(self, method: str, params: Json) -> None:
        if method == mcp.TOOLS_CHANGED:
            self._on_tools_changed()
        self._channel.notify(method, params)

    def ask(self, question: Question) -> None:
        self._channel.ask(question)

    async def start(self) -> None:
        if self._listening is not None:
            return
        try:
            await self.open()
        except Fault:
            self._reopen_later()
            raise

    async def subscribe(self, uri: str) -> bool:
        """Whether the server honours the subscription, which is then in force."""
        async with self._turn:
            uris = (await self._replace(self._session.subscriptions | {uri})).get(mcp.RESOURCE_SUBSCRIPTIONS)
            if is_honoured := isinstance(uris, list) and uri in uris:
                self._session.subscriptions.add(uri)
            return is_honoured

    async def open(self) -> Json:
        async with self._turn:
            return await self._replace(self._session.subscriptions)

    async def _replace(self, uris: set[str]) -> Json:
        """The old stream ends only when the new one is acknowledged, so that nothing falls between them."""
        wanted: Json = {
            flag: True
            for flag, (feature, _) in mcp.LIST_CHANGES.items()
            if mcp.offers(self.capabilities, feature, "listChanged")
        }
        if uris:
            wanted[mcp.RESOURCE_SUBSCRIPTIONS] = sorted(uris)
        is_legacy = self._session.server is not None and self._session.server.era == "legacy"
        if not wanted and not is_legacy:
            self._adopt(None)
            return {}
        stream = _ListenChannel(self)
        listening, kept = spawn(self._listen(stream, wanted)), None
        try:
            if not await self._clock.wait(self._timeout, stream.honoured, listening):
                raise NotDelivered("startup_timeout", "The server did not acknowledge a listen (timeouts.startup).")
            if not stream.honoured.done() and not listening.result().is_error:
                raise NotDelivered("upstream_refused", "The server ended a listen stream without acknowledging it.")
            honoured = stream.honoured.result() if stream.honoured.done() else {}
            kept = listening if (honoured or is_legacy) and not self._session.closed else None
            self._adopt(kept)
            return honoured
        finally:
            if kept is None:
                listening.cancel()

    async def _listen(self, stream: _ListenChannel, wanted: Json) -> Outcome:
        call = self._opening.aside(mcp.LISTEN, {"notifications": wanted})
        call.caller = self._session.caller
        with contextlib.suppress(Stale):
            return await self._listen_once(call, stream)
        return await self._listen_once(call, stream)

    async def _listen_once(self, call: Call, stream: _ListenChannel) -> Outcome:
        connection = await self._upstream.connect(call, stream)
        try:
            return await connection.request(mcp.LISTEN, call.params)
        finally:
            connection.release()

    def _adopt(self, listening: "asyncio.Task[Outcome] | None") -> None:
        previous, self._listening = self._listening, listening
        if previous is not None:
            previous.cancel()
        if listening is not None:
            self._opened_at = self._clock.now()
            listening.add_done_callback(self._dropped)

    def _dropped(self, listening: "asyncio.Task[Outcome]") -> None:
        if listening is self._listening:
            self._listening = None
            if self._clock.now() - self._opened_at > _HEALTHY_SECONDS:
                self._failures = 0
            self._reopen_later()

    def _reopen_later(self) -> None:
        if not self._session.closed and (self._reopening is None or self._reopening.done()):
            self._reopening = spawn(self._reopen())

    async def _reopen(self) -> None:
        while True:
            await asyncio.sleep(back_off(self._failures, most=_MAX_PAUSE_SECONDS))
            self._failures += 1
            with contextlib.suppress(Fault):
                honoured = await self.open()
                if self._listening is None or not self._listening.done():
                    break
        # Anything may have changed while nothing was listening.
        for flag, (_, method) in mcp.LIST_CHANGES.items():
            if honoured.get(flag):
                self.notify(method, {})
        for uri in sorted(self._session.subscriptions):
            self.notify(mcp.RESOURCE_UPDATED, {"uri": uri})

    def listen_again(self) -> None:
        """For a session that has moved to another server. As after any drop, its client hears of changes."""
        if self._listening is not None:
            self._listening.cancel()

    def _stop(self) -> None:
        self._adopt(None)
        if self._reopening is not None:
            self._reopening.cancel()
