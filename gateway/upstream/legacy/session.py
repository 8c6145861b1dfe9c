"""One session with a legacy server, and the owner of each message that arrives on it."""

import contextlib
from collections.abc import Callable
from typing import Protocol

from gateway.exchange.background import spawn
from gateway.exchange.call import Call, Caller, Server
from gateway.exchange.faults import Fault, Stale, UnknownOutcome
from gateway.exchange.outcome import Outcome
from gateway.exchange.question import Channel, Question
from gateway.upstream.legacy.handshake import Dialer
from gateway.upstream.legacy.subscriptions import Subscriptions
from gateway.upstream.pool import Pooled
from gateway.upstream.target import GATEWAY_INFO, Target
from gateway.upstream.transports.link import Link, Sender
from gateway.upstream.transports.streamable import StreamableLink
from gateway.wire import jsonrpc, mcp
from gateway.wire.codec import Json
from gateway_rules import LATEST_LEGACY


class Occupant(Protocol):
    """A call that is using the session."""

    call: Call
    channel: Channel
    can_be_asked: bool

    def take_question(self, message: Json) -> None: ...

    def fail(self, fault: Fault) -> None: ...

    def take_notification(self, method: str, params: Json) -> None: ...


class Session(Pooled):
    """Pooled for a caller, or, with a `client_session`, one legacy client's own."""

    def __init__(
        self,
        target: Target,
        dialer: Dialer,
        call: Call,
        capabilities: Json,
        on_change: Callable[["Session", str, Json], None],
    ) -> None:
        super().__init__(call.caller, call.session)
        self.target = target
        self.caller: Caller = call.caller
        self.link: Link | None = None
        self.server = Server("legacy", LATEST_LEGACY)
        self.subscriptions = Subscriptions(self.ask_server)
        self.log_level: str | None = None
        self.occupants: set[Occupant] = set()
        self.progress: dict[object, Occupant] = {}
        self.questions: dict[jsonrpc.RequestId, Question] = {}
        # `roots/list` requests that came outside any call, for the next call that can carry them.
        self.unasked_roots: dict[jsonrpc.RequestId, Json] = {}
        # The server gave up waiting for its roots before any call could ask for them.
        self.missed_roots = False
        self.was_leased = False
        # A call was abandoned here, so a message that names no call may be its.
        self.is_tainted = False
        # The server has just accepted this call's credentials, by letting it open the session.
        self.opened_for: Call | None = call
        self._dialer = dialer
        self._on_change = on_change
        info = call.client.info or GATEWAY_INFO
        modern = {"protocolVersion": LATEST_LEGACY, "capabilities": capabilities, "clientInfo": GATEWAY_INFO | info}
        self._handshake = call.session.handshake if call.session else modern
        if call.session is not None:
            call.session.on_close.append(self._retire)

    def must_check(self, call: Call) -> bool:
        """What the session remembers is served only to a caller whom the server still accepts."""
        is_opener = self.opened_for is call
        if is_opener:
            self.opened_for = None
        return call.caller.checked_upstream and not is_opener

    def _retire(self) -> None:
        self.target.pool.retire(self)

    async def open(self) -> None:
        await self.target.within_startup(self._open())

    async def _open(self) -> None:
        self.server = await self._dialer.initialize(self, self._handshake)
        assert self.link is not None
        client = self.client_session
        if client is not None:
            client.server = self.server
        # Before `initialized`, because servers ask for roots at once and drop the question if no stream is open.
        await self.link.listen()
        await self.link.send(jsonrpc.notification(mcp.INITIALIZED, {}), self)
        await self.link.listen()
        if client is None:
            if "roots" in self._handshake["capabilities"]:
                await self.ask_server(mcp.PING, {})  # lets that question arrive before the first call goes out
            return
        if client.log_level is not None:
            await self.ask_server(mcp.SET_LEVEL, {"level": client.log_level})
        for uri in list(client.subscriptions):
            await self.ask_server(mcp.SUBSCRIBE, {"uri": uri})

    async def close(self) -> None:
        if self.client_session is not None:
            with contextlib.suppress(ValueError):
                self.client_session.on_close.remove(self._retire)
        self._withdraw_questions()
        if self.link is not None:
            await self.link.close()

    def lost(self, fault: Fault) -> None:
        if self.opening is not None and self.opening.done():
            self._retire()
            self._withdraw_questions()
            # Other links end their own requests, and a server that lost the session ends their streams.
            if isinstance(self.link, StreamableLink) and not isinstance(fault, Stale):
                for occupant in self.occupants:
                    if occupant.can_be_asked:
                        occupant.fail(fault)

    def _withdraw_questions(self) -> None:
        for question in list(self.questions.values()):
            question.withdraw()

    async def ask_server(self, method: str, params: Json) -> Outcome:
        """A request of the gateway's own."""
        assert self.link is not None
        request = jsonrpc.request(self.link.next_id(), method, params)
        return Outcome.of_response(await self.link.request(request, self, self.receive))

    def question(self, message: Json, sender: Sender, deliver: Callable[[], None] | None = None) -> Question:
        """`deliver` is told when the server has taken the answer."""
        request_id = message["id"]

        async def send(answer: Outcome) -> None:
            assert self.link is not None
            try:
                await self.link.send(answer.as_response(request_id), sender)
            except Stale:
                raise UnknownOutcome("the server lost the session while it waited for the answer") from None
            if deliver is not None:
                deliver()

        question = self.questions[request_id] = Question(message["method"], message.get("params") or {}, send)
        question.when_settled(lambda _: self._forget(request_id, question))
        return question

    def _forget(self, request_id: jsonrpc.RequestId, question: Question) -> None:
        if self.questions.get(request_id) is question:
            del self.questions[request_id]

    def receive(self, message: Json, owner: Occupant | None = None) -> None:
        """`owner` is the call on whose own stream the message came."""
        method, params = message["method"], message.get("params") or {}
        if "id" in message:
            self._receive_request(message, owner)
        elif method == mcp.CANCELLED:
            self._withdraw(params.get("requestId"))
        elif method == mcp.PROGRESS and (holder := self._progress_holder(params)) is not None:
            holder.take_notification(method, params)
        elif self.client_session is not None:
            occupant = owner or (None if method in mcp.CHANGE_NOTIFICATIONS else self._only_askable())
            (occupant.channel if occupant else self.client_session.feed).notify(method, params)
        elif method in mcp.CHANGE_NOTIFICATIONS:
            self._on_change(self, method, params)
        elif method != mcp.PROGRESS and (occupant := owner or self._sole_owner(method)) is not None:
            occupant.take_notification(method, params)

    def _progress_holder(self, params: Json) -> Occupant | None:
        token = params.get(mcp.PROGRESS_TOKEN)
        return self.progress.get(token) if jsonrpc.is_id(token) else None

    def _only_askable(self) -> Occupant | None:
        askable = [occupant for occupant in self.occupants if occupant.can_be_asked]
        return askable[0] if len(askable) == 1 else None

    def _sole_owner(self, method: str) -> Occupant | None:
        """The one call that can have caused a message which names none."""
        if self.is_tainted or self.link is None or not self.link.has_session:
            return None
        if method == mcp.LOG:  # a list can log too
            return next(iter(self.occupants)) if len(self.occupants) == 1 else None
        return self._only_askable()

    def _receive_request(self, message: Json, owner: Occupant | None) -> None:
        method, request_id = message["method"], message["id"]
        if request_id in self.questions or request_id in self.unasked_roots:
            return  # a resumed stream may repeat it
        limit = self.target.settings.limits.max_questions
        if method == mcp.PING:
            self._reply(request_id, Outcome({}))
        elif len(self.unasked_roots) >= limit or len(self.questions) >= limit * max(1, len(self.occupants)):
            self._refuse(request_id, f"More than {limit} questions are open (limits.max_questions).")
        elif self.client_session is not None:
            if (occupant := owner or self._only_askable()) is not None:
                occupant.take_question(message)
            else:
                self.client_session.feed.ask(self.question(message, self.client_session))
        elif (occupant := owner or self._sole_owner(method)) is not None:
            occupant.take_question(message)
        elif method == mcp.LIST_ROOTS and self._can_keep_roots():
            self.unasked_roots[request_id] = message
        else:
            self._refuse(request_id, "The gateway cannot tell which call this request belongs to.")

    def _can_keep_roots(self) -> bool:
        # A call that shares the session may be the one that waits for it, and no later call may ever come.
        in_use = any(occupant.can_be_asked for occupant in self.occupants)
        is_ours = self.link is not None and self.link.has_session and not self.is_tainted
        return "roots" in self._handshake["capabilities"] and is_ours and not in_use

    def _withdraw(self, request_id: object) -> None:
        if not jsonrpc.is_id(request_id):
            return
        if self.unasked_roots.pop(request_id, None) is not None:
            self.missed_roots = True
        elif (question := self.questions.get(request_id)) is not None:
            question.withdraw()

    def _refuse(self, request_id: jsonrpc.RequestId, why: str) -> None:
        self._reply(request_id, Outcome.error(jsonrpc.INVALID_REQUEST, why))

    def _reply(self, request_id: jsonrpc.RequestId, outcome: Outcome) -> None:
        assert self.link is not None
        spawn(self.link.send(outcome.as_response(request_id), self))
