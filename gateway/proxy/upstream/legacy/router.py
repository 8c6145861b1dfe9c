"""Takes each request and notification that a legacy server sends on a session to the call that it belongs to."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from gateway.core.background import spawn
from gateway.core.exchange.call import Call, ClientSession
from gateway.core.exchange.faults import Fault, Stale, UnknownOutcome
from gateway.core.exchange.input_requests import ELICITATION_COMPLETE
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Question
from gateway.core.log import log
from gateway.core.wire import jsonrpc, mcp, tasks
from gateway.core.wire.codec import Json
from gateway.proxy.upstream.legacy.ownership import Ambiguity, Ownership
from gateway.proxy.upstream.legacy.turns import Tool, ToolHabits, Turns
from gateway.proxy.upstream.target import Target
from gateway.proxy.upstream.transports.link import Link, Sender


class Recipient(Protocol):
    """A call that is using the session."""

    call: Call
    tool: Tool
    # Its request has been sent, and is of a kind that can be asked something.
    can_be_asked: bool
    # Its request asks the server for a task, whose id is not yet known.
    is_creating_task: bool

    def take_question(self, message: Json) -> None: ...

    def take_notification(self, method: str, params: Json) -> None: ...

    def fail(self, fault: Fault) -> None: ...


class RoutedSession(Sender, Protocol):
    """What the router needs of its session."""

    # Set if the session is one legacy client's own.
    client_session: ClientSession | None
    label: str
    is_for_all_callers: bool
    has_served_several_callers: bool

    @property
    def open_link(self) -> Link: ...

    @property
    def declares_roots(self) -> bool: ...

    def publish(self, method: str, params: Json) -> None: ...


class MessageRouter:
    """A message goes to the call on whose stream it came, else to the call that it names, else to `ownership`."""

    def __init__(self, session: RoutedSession, target: Target, habits: ToolHabits) -> None:
        self.recipients: dict[Recipient, None] = {}
        # By ("progress", token), ("task", id) or ("elicitation", id).
        self.named: dict[tuple[str, object], Recipient] = {}
        # Under `sessions.state: shared`, the legacy client whose call a task or a URL elicitation has outlived.
        self.named_clients: dict[tuple[str, object], ClientSession] = {}
        # The `roots/list` requests that no call could carry yet. Each new call offers to.
        self.pending_roots: dict[jsonrpc.RequestId, Json] = {}
        # The server gave up waiting for its roots before any call could ask for them.
        self.missed_roots = False
        # Nothing that names no call is given to one. Calls that are unknown here may be running on the session.
        self.trusts_candidates = True
        self.ownership: Ownership[Recipient, Json] = Ownership(target.clock, self._assign, self._refuse_ambiguous)
        self.turns: Turns[Recipient] = Turns(habits, target.pacing_clock, target.settings.sessions.turn_wait)
        self._session = session
        self._route = target.route
        self._habits = habits
        self._max_questions = target.settings.limits.max_questions
        self._questions: dict[object, Question] = {}

    def receive(self, message: Json, stream: Recipient | None = None) -> None:
        """`stream` is the call on whose own stream the message came."""
        method, params = message["method"], message.get("params") or {}
        if "id" in message:
            self._receive_request(message, stream)
        elif method == mcp.CANCELLED:
            self._withdraw(params.get("requestId"), stream)
        else:
            self._receive_notification(method, params, stream)

    def _receive_notification(self, method: str, params: Json, stream: Recipient | None) -> None:
        client = self._session.client_session
        if method == mcp.PROGRESS:
            token = params.get(mcp.PROGRESS_TOKEN)
            if self._called(("progress", token)) is None and self._called(("progress", jsonrpc.as_number(token))):
                params = params | {mcp.PROGRESS_TOKEN: jsonrpc.as_number(token)}
            name: tuple[str, object] | None = ("progress", params.get(mcp.PROGRESS_TOKEN))
        elif method == ELICITATION_COMPLETE:
            name = ("elicitation", params.get("elicitationId"))
        else:
            name = _task_named_in(params)
        recipient = self._called(name) or stream
        if client is not None:
            recipient = recipient or (None if method in mcp.CHANGE_NOTIFICATIONS else self._only_askable())
        elif method in mcp.CHANGE_NOTIFICATIONS:
            self._session.publish(method, params)
            return
        elif method == mcp.PROGRESS:
            recipient = self._called(name)
        elif name is None or (method == ELICITATION_COMPLETE and self._client_of(name) is None):
            recipient = recipient or self._sole_candidate()
        if recipient is not None:
            recipient.take_notification(method, params)
        elif (client := client or self._client_of(name)) is not None:
            client.feed.notify(method, params)

    def _receive_request(self, message: Json, stream: Recipient | None) -> None:
        held, task = self.ownership.held, _task_named_in(message.get("params") or {})
        is_known = self._key(message["id"], stream) in self._questions or message["id"] in self.pending_roots
        if is_known or any(message["id"] == other["id"] for other in held):
            return  # a resumed stream may repeat it
        most = self._max_questions * max(1, len(self.recipients))
        if message["method"] == mcp.PING:
            self._reply(message, Outcome({}))
        elif len(self.pending_roots) >= self._max_questions or len(self._questions) + len(held) >= most:
            self._refuse(message, f"More than {self._max_questions} questions are open (limits.max_questions).")
        elif (recipient := stream or self._called(task)) is not None:
            recipient.take_question(message)
        elif (client := self._client_of(task)) is not None:
            client.feed.ask(self.open_question(message, None, partial(self.send_answer, message, client)))
        else:
            self.route_loose_question(message)

    def route_loose_question(self, message: Json) -> None:
        session, client = self._session, self._session.client_session
        needs_owner = message["method"] != mcp.LIST_ROOTS and any(
            other.can_be_asked and needs_own_questions(other.call) for other in self.recipients
        )
        if client is not None and not needs_owner:
            # Whichever call asked, the question is for this client.
            if (recipient := self._only_askable()) is not None:
                recipient.take_question(message)
            else:
                client.feed.ask(self.open_question(message, None, partial(self.send_answer, message, client)))
        elif not self.trusts_candidates or not session.open_link.has_session:
            self._refuse(message, "The gateway cannot tell which call this request belongs to.")
        elif message["method"] == mcp.LIST_ROOTS:
            self._route_roots(message)
        elif _task_named_in(message.get("params") or {}) is not None:
            self.ownership.ask(message, lambda recipient: recipient.is_creating_task)
        else:
            if self.ownership.candidates():
                self._habits.note_loose_question(set())
            self.ownership.ask(message)

    def _route_roots(self, message: Json) -> None:
        """One client's roots are the same in all its calls, so any of them can carry the question."""
        carriers = [other for other in self.recipients if other.can_be_asked and other.call.method in mcp.ASKING]
        if carriers and self._session.is_for_all_callers:
            self.ownership.ask(message)
        elif carriers:
            running = self.ownership.candidates()
            next((other for other in reversed(carriers) if other in running), carriers[-1]).take_question(message)
        elif self._session.declares_roots:
            self.pending_roots[message["id"]] = message
        else:
            self._refuse(message, "The client did not declare the capability for roots/list.")

    def _assign(self, recipient: Recipient, message: Json) -> None:
        if message["method"] != mcp.LIST_ROOTS:
            self._habits.note_loose_question({recipient.tool})
        recipient.take_question(message)

    def _refuse_ambiguous(self, message: Json, why: Ambiguity, candidates: set[Recipient]) -> None:
        cause = f"The gateway cannot tell which call this request belongs to: {why.value}."
        if candidates:
            self._habits.note_loose_question({recipient.tool for recipient in candidates})
            cause += " Try again later. With sessions.state: none, each call has a session of its own."
        log.warning(
            "question_refused",
            route=self._route,
            upstream_session=self._session.label,
            method=message["method"][:100],
            candidates=sorted(recipient.call.id for recipient in candidates),
            error=cause,
        )
        self._refuse(message, cause)

    def name_task(self, task_id: str, recipient: Recipient) -> None:
        """Some servers ask in a task's name before they have answered with the task."""
        self.named["task", task_id] = recipient
        for message in self.ownership.held:
            if _task_named_in(message.get("params") or {}) == ("task", task_id):
                self.ownership.withdraw(message)
                recipient.take_question(message)

    def open_question(
        self, message: Json, recipient: Recipient | None, deliver: Callable[[Outcome], Awaitable[None]]
    ) -> Question:
        key = self._key(message["id"], recipient)
        question = self._questions[key] = Question(message["method"], message.get("params") or {}, deliver)

        def forget(answer: Outcome | None) -> None:
            if self._questions.get(key) is question:
                del self._questions[key]

        question.when_settled(forget)
        return question

    async def send_answer(self, message: Json, sender: Sender, answer: Outcome) -> None:
        try:
            await self._session.open_link.send(answer.as_response(message["id"]), sender)
        except Stale:
            raise UnknownOutcome("the server lost the session while it waited for the answer") from None

    def withdraw_all(self) -> None:
        self.pending_roots.clear()
        for message in self.ownership.held:
            self.ownership.withdraw(message)
        for question in list(self._questions.values()):
            question.withdraw()

    def _withdraw(self, request_id: object, stream: Recipient | None) -> None:
        if not jsonrpc.is_id(request_id):
            return
        if self.pending_roots.pop(request_id, None) is not None:
            self.missed_roots = True
        for message in self.ownership.held:
            if message["id"] == request_id:
                self.ownership.withdraw(message)
        if (question := self._questions.get(self._key(request_id, stream))) is not None:
            question.withdraw()

    def _key(self, request_id: jsonrpc.RequestId, recipient: Recipient | None) -> object:
        """A server without sessions counts its questions anew for each request."""
        return request_id if self._session.open_link.has_session else (request_id, recipient)

    def _called(self, name: tuple[str, object] | None) -> Recipient | None:
        return self.named.get(name) if name is not None and jsonrpc.is_id(name[1]) else None

    def _client_of(self, name: tuple[str, object] | None) -> ClientSession | None:
        return self.named_clients.get((name[0], str(name[1]))) if name is not None else None

    def _only_askable(self) -> Recipient | None:
        askable = [recipient for recipient in self.recipients if recipient.can_be_asked]
        return askable[0] if len(askable) == 1 else None

    def _sole_candidate(self) -> Recipient | None:
        """The call that a loose notification goes to. Unlike a question, it may come from a call that has ended."""
        if self._session.has_served_several_callers or self.ownership.has_lost_call:
            return None
        candidates = self.ownership.candidates()
        if len(candidates) != 1 or not self.trusts_candidates or not self._session.open_link.has_session:
            return None
        return next((recipient for recipient in candidates if recipient in self.recipients), None)

    def _refuse(self, message: Json, why: str) -> None:
        self._reply(message, Outcome.error(jsonrpc.INVALID_REQUEST, why))

    def _reply(self, message: Json, outcome: Outcome) -> None:
        spawn(self.send_answer(message, self._session, outcome))


def needs_own_questions(call: Call) -> bool:
    """Whether a question must come through the call itself, and not just reach the client somehow."""
    return call.session is None or bool(call.client.reviewed_modes) or call.review == "always"


def _task_named_in(params: Json) -> tuple[str, object] | None:
    related = jsonrpc.object_at(jsonrpc.object_at(params, "_meta"), tasks.META_RELATED)
    task_id = related.get("taskId", params.get("taskId"))
    return None if task_id is None else ("task", task_id)
