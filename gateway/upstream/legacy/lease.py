"""One call's use of a legacy session: its ids, its questions, and the clean-up when it is abandoned."""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping
from functools import partial

from gateway.exchange.background import spawn
from gateway.exchange.call import Call
from gateway.exchange.clock import Timer, resolve
from gateway.exchange.faults import Fault, NotDelivered, Stale, UnknownOutcome
from gateway.exchange.outcome import Outcome
from gateway.exchange.question import Channel, Question, no_answer
from gateway.upstream.legacy.session import Session
from gateway.upstream.pool import Use
from gateway.upstream.target import CANCEL_SECONDS
from gateway.upstream.transports.streamable import StreamableLink
from gateway.wire import jsonrpc, mcp
from gateway.wire.codec import Json

# Servers take in new roots with I/O of their own, and nothing tells when they are done.
_ROOTS_SETTLE_SECONDS = 0.1
# What the Python 1.x SDK says to a method that it does not know.
_UNKNOWN_METHOD = {"code": jsonrpc.INVALID_PARAMS, "message": "Invalid request parameters"}


class Lease:
    mirrors_parameters = False

    def __init__(self, session: Session, use: Use, call: Call, channel: Channel, *, can_be_asked: bool) -> None:
        assert session.link is not None
        self.session = session
        self.server = call.server = session.server
        self.call = call
        self.channel = channel
        # Only once its request is on the way, so that an earlier question is not taken for its own.
        self.can_be_asked = False
        self._will_be_askable = can_be_asked
        self._use = use
        self._link = session.link
        self._questions: dict[Question, Json] = {}
        # The token that the server knows, and the client's own.
        self._tokens: dict[object, object] = {}
        self._abandoned: list[int] = []
        self._has_acted = False
        self._task: asyncio.Task[object] | None = None
        self._lost_answer: Timer | None = None
        self._failure: Fault | None = None
        self._must_check = session.must_check(call)
        session.caller = call.caller
        session.occupants.add(self)

    async def request(self, method: str, params: Json, headers: Mapping[str, str] | None = None) -> Outcome:
        if method in (mcp.DISCOVER, mcp.INITIALIZE):
            await self._check_caller()
            return Outcome(self.server.description)
        if method == mcp.LISTEN:  # a legacy client's own session already feeds it, for as long as it lasts
            await self._check_caller()
            await self._link.listen()
            self.channel.notify(mcp.ACKNOWLEDGED, params)
            await asyncio.shield(self.session.retired)
            return Outcome({})
        if self._will_be_askable and not self.can_be_asked and method == self.call.method:
            await self._prepare()
        outcome = await self._send(method, params, headers)
        if method not in mcp.KNOWN_METHODS and outcome.is_error and _UNKNOWN_METHOD.items() <= outcome.body.items():
            return Outcome.error(jsonrpc.METHOD_NOT_FOUND, "Method not found")
        return outcome

    async def _check_caller(self) -> None:
        if self._must_check:
            await self._send(mcp.PING, {})

    async def _prepare(self) -> None:
        session, level = self.session, self.call.log_level
        await self._link.listen()
        if session.client_session is None:
            if level is not None and "logging" in self.server.capabilities and self._needs_level(level):
                await self._send(mcp.SET_LEVEL, {"level": level})
                session.log_level = level
            while session.unasked_roots and self.call.method in mcp.ASKING:
                await self._supply_roots()
        session.was_leased = self.can_be_asked = True

    def _needs_level(self, level: str) -> bool:
        """The client's side filters by level, so the server only has to send enough."""
        return self.session.log_level is None or not mcp.reaches_level(level, self.session.log_level)

    async def _supply_roots(self) -> None:
        session = self.session
        requests, session.unasked_roots = session.unasked_roots, {}
        settled = []
        for message in requests.values():
            settled.append(done := asyncio.get_running_loop().create_future())
            self.take_question(message, done)
        await asyncio.wait(settled)
        self._has_acted = True  # a new session would ask again
        await self._send(mcp.PING, {})
        await asyncio.sleep(_ROOTS_SETTLE_SECONDS)

    async def _send(self, method: str, params: Json, headers: Mapping[str, str] | None = None) -> Outcome:
        session = self.session
        request_id = self._next_id(method)
        if jsonrpc.is_id(token := mcp.progress_token(params)):
            # One client's own session needs no new token, and the token of a task outlives its request.
            known_as = token if session.client_session else request_id
            self._tokens[known_as] = token
            session.progress[known_as] = self
            params = mcp.with_meta(params, mcp.PROGRESS_TOKEN, known_as)
        has_acted, self._has_acted = self._has_acted, self._has_acted or method not in mcp.HARMLESS
        self._task = task = asyncio.current_task()
        if method == self.call.method and self._use is Use.LEASE and "task" not in params:
            self.call.resume_point = partial(self._resume_point, request_id)
        try:
            message = jsonrpc.request(request_id, method, params)
            return Outcome.of_response(await self._exchange(message, headers))
        except Stale as fault:
            if has_acted:
                raise UnknownOutcome("the server lost the session in the middle of the call") from fault
            raise
        except NotDelivered:
            raise
        except Fault as fault:
            if fault.reason != "upstream_refused":
                self._abandoned.append(request_id)
            raise
        except asyncio.CancelledError:
            self._abandoned.append(request_id)
            if self._failure is not None and task is not None and not task.uncancel():
                raise self._failure from None
            raise
        finally:
            self._task = None
            self._stop_doubting()

    def _next_id(self, method: str) -> int:
        return self._link.next_id()

    def _exchange(self, message: Json, headers: Mapping[str, str] | None) -> Awaitable[Json]:
        return self._link.request(message, self.call, self._receive, headers)

    def _resume_point(self, request_id: int) -> Json | None:
        """Part of a stored format; `adoption` reads it."""
        link = self._link
        if not isinstance(link, StreamableLink) or not link.has_session:
            return None
        if (reader := link.readers.get(request_id)) is None or reader.last_id is None:
            return None
        return {
            "session": link.session_id,
            "cookies": link.cookies.values,
            "revision": self.server.revision,
            "description": self.server.description,
            "request": request_id,
            "last_event": reader.last_id,
            "questions": list(self._questions.values()),
            "generation": 0,  # a replica of release 0.1.0 needs it
        }

    async def notify(self, method: str, params: Json) -> None:
        await self._link.send(jsonrpc.notification(method, params), self.call)

    def _receive(self, message: Json) -> None:
        self._stop_doubting()
        self.session.receive(message, self)

    def take_question(self, message: Json, settled: "asyncio.Future[None] | None" = None) -> None:
        question = self.session.question(message, self.call, None if self._link.has_session else self._doubt_answer)
        self._questions[question] = message
        question.when_settled(lambda _: self._questions.pop(question, None))
        if settled is not None:
            question.when_settled(lambda _: resolve(settled))
        self.channel.ask(question)

    def take_notification(self, method: str, params: Json) -> None:
        if method == mcp.PROGRESS:
            params = params | {mcp.PROGRESS_TOKEN: self._tokens[params[mcp.PROGRESS_TOKEN]]}
        self.channel.notify(method, params)

    def _doubt_answer(self) -> None:
        self._stop_doubting()
        if self._task is not None and not any(question.is_open for question in self._questions):
            target = self.session.target
            self._lost_answer = target.clock.call_later(target.settings.timeouts.sessionless_answer, self._give_up)

    def _stop_doubting(self) -> None:
        if self._lost_answer is not None:
            self._lost_answer.cancel()
            self._lost_answer = None

    def _give_up(self) -> None:
        cause = "the server said nothing after the answer (timeouts.sessionless_answer). It has no sessions, and such "
        self.fail(UnknownOutcome(cause + "servers usually lose answers, so run it with sessions"))

    def fail(self, fault: Fault) -> None:
        """Ends the open request."""
        if self._task is not None and self._failure is None:
            self._failure = fault
            self._task.cancel()

    def abandon(self) -> None:
        """The server may still be working for this call, though no request is open: a task, say."""
        if self.session.client_session is None:
            self.session.is_tainted = True
            self.session.target.pool.retire(self.session)

    def release(self) -> None:
        session = self.session
        session.occupants.discard(self)
        self.call.resume_point = None
        self._stop_doubting()
        for token in self._tokens:
            if session.progress.get(token) is self:
                del session.progress[token]
        if self._abandoned and self.can_be_asked:
            self.abandon()
        unanswered = self._leave_questions() if self._questions else []
        if unanswered or self._abandoned or self.call.is_still_ours is not None:
            spawn(self._release_server(unanswered)).add_done_callback(lambda _: self._leave_pool())
        else:
            self._leave_pool()

    def _leave_questions(self) -> list[Json]:
        """Withdraws the open questions from the client, and returns those that the server must be released from."""
        session, unanswered = self.session, []
        if session.client_session is not None and not self._abandoned:
            return []  # that client can still answer
        for question, message in list(self._questions.items()):
            if question.is_open:
                question.withdraw()
                if question.method == mcp.LIST_ROOTS and not self._abandoned:
                    session.unasked_roots[message["id"]] = message
                else:
                    unanswered.append(message)
        return unanswered

    async def _release_server(self, unanswered: list[Json]) -> None:
        if self.call.is_still_ours is not None and not await self.call.is_still_ours():
            assert isinstance(self._link, StreamableLink)
            self._link.is_handed_over = True
            self.abandon()
            return
        why = "The client is gone." if self.call.interruption is None else f"The call ended: {self.call.interruption}."
        answers = [no_answer(message["method"], why).as_response(message["id"]) for message in unanswered]
        cancels = [jsonrpc.notification(mcp.CANCELLED, {"requestId": id_, "reason": why}) for id_ in self._abandoned]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CANCEL_SECONDS):
                for message in answers + cancels:
                    with contextlib.suppress(Fault):
                        await self._link.send(message, self.call)

    def _leave_pool(self) -> None:
        self.session.target.pool.release(self.session, self._use)
