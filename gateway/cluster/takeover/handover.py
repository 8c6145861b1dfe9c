"""The owner's side of a takeover: what each call keeps in the store while it waits. takeover.py has the theory."""

import asyncio
import contextlib
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gateway.cluster.takeover.claims import Claims, SavedRound
from gateway.cluster.takeover.waiting_call import ReviewStream, WaitingCall, asked_digest, waiting_key
from gateway.core.clock import resolve
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import UnknownOutcome
from gateway.core.exchange.handover import Handover, Inherited, WaitingPlace, review_place
from gateway.core.exchange.question import Question, ReviewLink
from gateway.core.wire.codec import Json
from gateway.proxy.route import Route


@dataclass(slots=True)
class OwnCalls:
    """This replica's calls that another could take."""

    claims: Claims
    routes: dict[str, Route] = field(default_factory=dict)
    by_place: dict[str, WaitingCall] = field(default_factory=dict)
    # Of the requests that were sent a review's link, or have come back to their reviews here.
    with_link: "set[CallHandover]" = field(default_factory=set)
    # The places whose calls have left this replica, while their questions may still be open elsewhere.
    let_go: Counter[str] = field(default_factory=Counter)

    def handover_of(self, call: Call) -> "CallHandover":
        """Gives the call its handover, unless it has one."""
        if not isinstance(call.handover, CallHandover):
            call.handover = CallHandover(self, call)
        return call.handover

    def note_let_go(self, place: str, seconds: float) -> None:
        self.let_go[place] += 1
        self.claims.clock.call_later(seconds, partial(self._forget_let_go, place))

    def _forget_let_go(self, place: str) -> None:
        self.let_go[place] -= 1
        if not self.let_go[place]:
            del self.let_go[place]


@dataclass(slots=True)
class _Wait:
    questions: Sequence[Question]
    server_round: Json | None
    # Set once one of the questions has reached a place that another replica could serve.
    waiting: WaitingCall | None = None


@dataclass(slots=True)
class _EarlierQuestions:
    place: str
    # Each question's digest and label, in order.
    labels: list[list[Any]]
    asked_again: "asyncio.Future[None]"


class CallHandover(Handover):
    """The `Handover` of one call of a gateway with a store."""

    def __init__(self, own: OwnCalls, call: Call) -> None:
        self._own = own
        self._claims = own.claims
        self._call_ref = weakref.ref(call)  # a cycle would keep the ended call in memory
        # For a request that is open on a legacy server. `SharedCall` saves the offer, and sets the check from then on.
        self._offer: Callable[[], Json | None] | None = None
        self.is_still_ours: Callable[[], Awaitable[bool]] | None = None
        # For a wait with nothing open on the server.
        self._wait: _Wait | None = None
        self._latest_round = 0
        self._earlier: _EarlierQuestions | None = None
        # For a request that was sent a review's link. `_can_leave` is set if it has come back to its review here.
        self.review_stream: ReviewStream | None = None
        self.earlier_link_label: Json | None = None
        self._can_leave: Callable[[], bool] | None = None

    @property
    def _call(self) -> Call:
        call = self._call_ref()
        assert call is not None
        return call

    @property
    def _waiting(self) -> WaitingCall | None:
        return None if self._wait is None else self._wait.waiting

    @property
    def _park_seconds(self) -> float:
        return self._call.rules.park_timeout or self._own.routes[self._call.route].settings.timeouts.park

    # A request that is open on a legacy server.

    def offer_request(self, describe: Callable[[], Json | None]) -> None:
        self._offer = describe

    def describe_request(self) -> Json | None:
        return None if self._offer is None else self._offer()

    def withdraw_request(self) -> Callable[[], Awaitable[bool]] | None:
        check, self._offer, self.is_still_ours = self.is_still_ours, None, None
        return check

    # A wait for answers.

    @contextlib.asynccontextmanager
    async def waiting(self, questions: Sequence[Question], server_round: Json | None) -> AsyncIterator[None]:
        call, clock = self._call, self._claims.clock
        self._wait = wait = _Wait(questions, server_round)
        try:
            yield
            if wait.waiting is not None and not await wait.waiting.claim(clock, self._park_seconds):
                await wait.waiting.leave_if_taken()
                raise UnknownOutcome("another replica may have carried the call on, so this one did not")
        except BaseException:
            if wait.waiting is not None and wait.waiting.has_left:
                self._own.note_let_go(wait.waiting.place.name, self._park_seconds)
            elif wait.waiting is not None:
                wait.waiting.has_failed = call.interruption != "cancelled"
                # So that a late answer cannot bring the call back.
                self._claims.records.in_background(wait.waiting.claim(clock, self._park_seconds))
            raise
        finally:
            self._wait = None
            if (waiting := wait.waiting) is not None:
                resolve(waiting.settled)
                if self._own.by_place.get(waiting.place.name) is waiting:
                    del self._own.by_place[waiting.place.name]
        if call.inherited.lacks_confirmation:
            call.inherited = replace(call.inherited, lacks_confirmation=False)

    def wants_question(self, question: Question) -> bool:
        """A task cannot move with the call, and neither can a legacy server's session."""
        call, wait, is_link = self._call, self._wait, self._link_asked_by(question) is not None
        if is_link and self._can_leave is not None:
            return True
        if wait is None or not (is_link or question in wait.questions) or call.is_task:
            return False
        if call.session is not None:
            is_toward_modern = call.session.server is not None and call.session.server.era == "modern"
            return is_toward_modern and call.task_observer is None  # with an observer, it has asked for a task
        if wait.server_round is not None:
            return True
        route = self._own.routes.get(call.route)
        return route is not None and call.rules.era is None and route.known_era("modern") == "modern"

    def note_question(self, question: Question, place: WaitingPlace, label: Json) -> None:
        call, wait = self._call, self._wait
        if call.route not in self._own.routes:
            return
        if (link := self._link_asked_by(question)) is not None:
            self._note_link(question, link, place, label)
            return
        if self.review_stream is not None:  # its record must last as long as each new question
            self.review_stream.save_soon()
        assert wait is not None
        if wait.waiting is not None and wait.waiting.place.name != place.name and wait.waiting.has(question):
            # The client cancelled it unseen, and it has moved from the client's stream to a review.
            self._own.by_place.pop(wait.waiting.place.name, None)
            self._claims.records.in_background(wait.waiting.claim(self._claims.clock, self._park_seconds))
            resolve(wait.waiting.settled)
            wait.waiting = None
        if wait.waiting is None:
            if not self._claims.records.store.is_up:
                return
            self._latest_round += 1
            expires_at = self._claims.clock.now() + self._park_seconds
            saved = SavedRound(self._claims, waiting_key(place.name), self._latest_round, expires_at, place.keep)
            facts = {"server_round": wait.server_round, "server": call.placement.server}
            self._own.by_place[place.name] = wait.waiting = WaitingCall(wait.questions, facts, place, saved)
        if wait.waiting.place.name == place.name:  # with a record for each of two places, two replicas could take it
            wait.waiting.add(question, label)

    def note_change(self) -> None:
        if self._waiting is not None:
            self._waiting.save_soon()

    @property
    def can_move(self) -> bool:
        is_saved = self._can_leave is not None or (self._waiting is not None and self._waiting.can_move)
        return is_saved and self._claims.records.store.is_up

    def inherit_wait(self, place: str, record: Json) -> "asyncio.Future[None]":
        """Makes the call go on from another replica's record. The result is done once the call asks again."""
        server_round = record["server_round"]
        self._call.inherited = Inherited(
            place=record["call"], server_round=server_round, lacks_confirmation=server_round is None
        )
        self._latest_round = record["round"]
        self._earlier = _EarlierQuestions(place, list(record["questions"]), asyncio.get_running_loop().create_future())
        return self._earlier.asked_again

    def earlier_label(self, question: Question, place: str) -> Json | None:
        if (link := self._link_asked_by(question)) is not None:
            return self.earlier_link_label if link.is_open else None
        if (earlier := self._earlier) is None:
            return None
        resolve(earlier.asked_again)
        is_same_round = self._wait is not None and self._wait.server_round is self._call.inherited.server_round
        if not is_same_round or place != earlier.place:
            return None  # a later question with the same words must not get an earlier one's answer
        digest = asked_digest(question)
        for index, (asked, label) in enumerate(earlier.labels):
            if asked == digest:
                del earlier.labels[index]
                return label if isinstance(label, dict) else None
        return None

    # A request that was sent a review's link.

    def _link_asked_by(self, question: Question) -> ReviewLink | None:
        link = self._call.review_link
        return link if link is not None and question is link.question else None

    def _note_link(self, question: Question, link: ReviewLink, place: WaitingPlace, label: Json) -> None:
        link.let_go, link.request_id = place.let_go, place.describe()["id"]
        if (stream := self.review_stream) is None:
            records, replica = self._claims.records, self._claims.membership.replica
            stream = self.review_stream = ReviewStream(records, replica, link, place, self.review_stream_seconds)
            self._own.with_link.add(self)
        stream.note_link(label)
        question.when_settled(lambda _: stream.save_soon())

    @property
    def review_stream_seconds(self) -> float:
        return self._park_seconds + self._own.routes[self._call.route].settings.timeouts.repeat

    def note_return(self, can_leave: Callable[[], bool]) -> None:
        self._can_leave = can_leave
        self._own.with_link.add(self)

    def leave_review(self) -> str | None:
        """Ends a request that only waits for another replica's review, and returns that review's place."""
        link = self._call.review_link
        if self._can_leave is None or not self._can_leave() or link is None or link.let_go is None:
            return None
        link.let_go()
        return review_place(link.case_id)

    def forget_link(self) -> None:
        self._own.with_link.discard(self)
        self._can_leave = self.review_stream = None
        self._call.review_link = None  # it refers back to the call
