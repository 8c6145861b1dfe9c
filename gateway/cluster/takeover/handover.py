"""Moves a call to another replica when its own has gone.

`waiting:DIGEST` is the record of a call that waits for answers with nothing open on the server. Any replica can start
that call again from the record, and ask the same questions under the same labels.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from gateway.cluster.store.base import StoreDown
from gateway.cluster.takeover.claims import Claims, SavedRound
from gateway.cluster.takeover.review_streams import ReviewStream, link_of, review_stream_key
from gateway.cluster.takeover.waiting_call import WaitingCall, asked_digest, waiting_key
from gateway.core.background import spawn
from gateway.core.clock import resolve
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import UnknownOutcome
from gateway.core.exchange.handover import Handover, WaitingPlace, review_place
from gateway.core.exchange.question import Question, ReviewLink
from gateway.core.wire.codec import Json
from gateway.proxy.route import Route
from gateway.telemetry.metrics import Metrics

_MAX_ATTEMPTS = 5

_Start = Callable[[], "asyncio.Future[Any]"]
# Makes the call from what its place described, and gives the function that starts it. It makes every check that can
# refuse the call, because it comes before the claim.
Revival = Callable[[Json], Awaitable[tuple[Call, _Start]]]


@dataclass(slots=True)
class _Inheritance:
    place: str
    description: Json
    server_round: Json | None
    # Each question's digest and label, in order.
    questions: list[list[Any]]
    has_asked: "asyncio.Future[None]"
    lacks_confirmation: bool


@dataclass(slots=True)
class _Wait:
    questions: Sequence[Question]
    server_round: Json | None
    # Set once one of the questions has reached a place that another replica could serve.
    waiting: WaitingCall | None = None


def _replace(old: Json, new: Json, current: Json | None) -> Json | None:
    return new if current == old else None


def _link_asked_by(call: Call, question: Question) -> ReviewLink | None:
    return link if (link := call.review_link) is not None and question is link.question else None


class StoreHandover(Handover):
    """The `Handover` of a gateway with a store."""

    def __init__(self, claims: Claims, metrics: Metrics) -> None:
        self.routes: dict[str, Route] = {}
        self._claims = claims
        self._records, self._membership, self._clock = claims.records, claims.membership, claims.clock
        self._metrics = metrics
        self._offers: dict[Call, Callable[[], Json | None]] = {}
        self._checks: dict[Call, Callable[[], Awaitable[bool]]] = {}
        self._requests: WeakKeyDictionary[Call, Json] = WeakKeyDictionary()
        self._inherited: WeakKeyDictionary[Call, _Inheritance] = WeakKeyDictionary()
        self._latest_round: WeakKeyDictionary[Call, int] = WeakKeyDictionary()
        self._rounds: dict[Call, _Wait] = {}
        self._by_place: dict[str, WaitingCall] = {}
        self._review_streams: dict[Call, ReviewStream] = {}
        # The requests that have come back to their reviews here, and whether each could leave again.
        self._returned: dict[Call, Callable[[], bool]] = {}
        self._link_labels: WeakKeyDictionary[Call, Json | None] = WeakKeyDictionary()
        self._searches: dict[str, asyncio.Task[str | None]] = {}
        # The places that a drain has left in the store, which others can take only once this replica has gone.
        self._left: set[str] = set()
        # The places whose calls have left this replica, while their questions may still be open elsewhere.
        self._let_go: Counter[str] = Counter()
        self._is_leaving = False
        self._has_gone = asyncio.Event()
        claims.membership.on_reconnect.append(self.check_records)

    def add_route(self, route: Route) -> None:
        self.routes[route.name] = route

    def remove_route(self, name: str) -> None:
        del self.routes[name]

    # Requests that are open on a legacy server. `SharedCall` saves them, and `RetryDispatcher` takes them over.

    def offer_request(self, call: Call, describe: Callable[[], Json | None]) -> None:
        self._offers[call] = describe

    def describe_request(self, call: Call) -> Json | None:
        return self._offers[call]() if call in self._offers else None

    def guard_request(self, call: Call, is_still_ours: Callable[[], Awaitable[bool]]) -> None:
        """Another replica may take the request over from now on."""
        self._checks[call] = is_still_ours

    def unguard_request(self, call: Call) -> None:
        self._checks.pop(call, None)

    def withdraw_request(self, call: Call) -> Callable[[], Awaitable[bool]] | None:
        self._offers.pop(call, None)
        return self._checks.pop(call, None)

    def inherit_request(self, call: Call, description: Json) -> None:
        self._requests[call] = description

    def inherited_request(self, call: Call) -> Json | None:
        return self._requests.get(call)

    # The owner of a waiting call.

    @contextlib.asynccontextmanager
    async def waiting(
        self, call: Call, questions: Sequence[Question], server_round: Json | None
    ) -> AsyncIterator[None]:
        self._rounds[call] = round_ = _Wait(questions, server_round)
        try:
            yield
            if (waiting := round_.waiting) is not None and not await waiting.claim(self._clock, self._park(call)):
                await waiting.leave_if_taken()
                raise UnknownOutcome("another replica may have carried the call on, so this one did not")
        except BaseException:
            if (waiting := round_.waiting) is not None and waiting.has_left:
                self._let_go[waiting.place.name] += 1
                self._clock.call_later(self._park(call), partial(self._forget_let_go, waiting.place.name))
            elif waiting is not None:
                waiting.has_failed = call.interruption != "cancelled"
                # So that a late answer cannot bring the call back.
                self._records.in_background(waiting.claim(self._clock, self._park(call)))
            raise
        finally:
            del self._rounds[call]
            if (waiting := round_.waiting) is not None:
                resolve(waiting.settled)
                if self._by_place.get(waiting.place.name) is waiting:
                    del self._by_place[waiting.place.name]
        if call in self._inherited:
            self._inherited[call].lacks_confirmation = False

    def _forget_let_go(self, place: str) -> None:
        self._let_go -= Counter([place])

    def has_let_go(self, place: str) -> bool:
        return place in self._let_go

    @contextlib.asynccontextmanager
    async def answering(self, place: str) -> AsyncIterator[None]:
        waiting = self._by_place.get(place)
        yield
        if waiting is not None:
            await waiting.until_answers_are_safe(self._records.store)
            if waiting.has_failed:
                raise UnknownOutcome("the answer was not delivered, as the store could not confirm who has the call")

    def _park(self, call: Call) -> float:
        return call.rules.park_timeout or self.routes[call.route].settings.timeouts.park

    def wants_question(self, call: Call, question: Question) -> bool:
        """A task cannot move with the call, and neither can a legacy server's session."""
        round_, is_link = self._rounds.get(call), _link_asked_by(call, question) is not None
        if is_link and call in self._returned:
            return True
        if round_ is None or not (is_link or question in round_.questions) or call.is_task:
            return False
        if call.session is not None:
            is_toward_modern = call.session.server is not None and call.session.server.era == "modern"
            return is_toward_modern and call.task_observer is None  # with an observer, it has asked for a task
        if round_.server_round is not None:
            return True
        route = self.routes.get(call.route)
        return route is not None and call.rules.era is None and route.pipeline.switch.known_era("modern") == "modern"

    def note_question(self, call: Call, question: Question, place: WaitingPlace, label: Json) -> None:
        if (link := _link_asked_by(call, question)) is not None:
            self._note_link(call, question, link, place, label)
            return
        if call in self._review_streams:  # its record must last as long as each new question
            self._review_streams[call].save_soon()
        round_ = self._rounds[call]
        if round_.waiting is None:
            if not self._records.store.is_up or call.route not in self.routes:
                return
            self._latest_round[call] = number = self._latest_round.get(call, 0) + 1
            expires_at = self._clock.now() + self._park(call)
            saved = SavedRound(self._claims, waiting_key(place.name), number, expires_at, place.keep)
            facts = {"server_round": round_.server_round, "server": call.placement.server}
            round_.waiting = WaitingCall(round_.questions, facts, place, saved)
            self._by_place[place.name] = round_.waiting
        if round_.waiting.place.name == place.name:  # with a record for each of two places, two replicas could take it
            round_.waiting.add(question, label)

    def _waiting_of(self, call: Call) -> WaitingCall | None:
        return self._rounds[call].waiting if call in self._rounds else None

    def note_change(self, call: Call) -> None:
        if (waiting := self._waiting_of(call)) is not None:
            waiting.save_soon()

    def can_move(self, call: Call) -> bool:
        if call in self._returned:
            return self._records.store.is_up
        return (waiting := self._waiting_of(call)) is not None and waiting.can_move and self._records.store.is_up

    def waiting_at(self, place: str) -> WaitingCall | None:
        return self._by_place.get(place)

    def check_records(self) -> None:
        """The store may have lost a record or failed over, and another replica may have taken a call."""
        for waiting in self._by_place.values():
            self._records.in_background(waiting.leave_if_taken())
            waiting.save_soon()
        for stream in self._review_streams.values():
            stream.save_soon()

    def leave_all(self) -> bool:
        """At the end of a drain, the calls that still wait are left in the store rather than cancelled."""
        self._is_leaving = True
        for name, waiting in list(self._by_place.items()):
            if waiting.can_move:
                self._left.add(name)
                waiting.leave()
        for call, can_leave in list(self._returned.items()):
            if can_leave() and (link := call.review_link) is not None and link.let_go is not None:
                self._left.add(review_place(link.case_id))
                link.let_go()
        return bool(self._left)

    def close(self) -> None:
        self._has_gone.set()

    # A request that was sent a review's link.

    def _note_link(self, call: Call, question: Question, link: ReviewLink, place: WaitingPlace, label: Json) -> None:
        if call.route not in self.routes:
            return
        link.let_go, link.request_id = place.let_go, place.describe()["id"]
        if (stream := self._review_streams.get(call)) is None:
            stream = ReviewStream(self._records, self._membership.replica, link, place, self._stream_ttl(call))
            self._review_streams[call] = stream
        stream.note_link(label)
        question.when_settled(lambda _: stream.save_soon())

    def _stream_ttl(self, call: Call) -> float:
        return self._park(call) + self.routes[call.route].settings.timeouts.repeat

    def note_return(self, call: Call, can_leave: Callable[[], bool]) -> None:
        self._returned[call] = can_leave

    def forget_link(self, call: Call) -> None:
        self._returned.pop(call, None)
        self._review_streams.pop(call, None)
        call.review_link = None  # it refers back to the call

    async def find_review_stream(self, place: str, revive: Revival, is_here: Callable[[], bool]) -> str | None:
        """Names the living replica that has the stream. If none has, this one takes it."""
        key = review_stream_key(place)
        return await self._search(key, lambda: self._find_review_stream(key, revive, is_here))

    async def _find_review_stream(self, key: str, revive: Revival, is_here: Callable[[], bool]) -> str | None:
        replica = self._membership.replica
        for _ in range(_MAX_ATTEMPTS):
            if (record := await self._records.read(key)) is None:
                return None
            owner: str = record["owner"]
            if is_here() if owner == replica else await self._membership.status_of(owner) != "dead":
                return owner
            if self._is_leaving:
                await self._has_gone.wait()  # as in `refuse_if_left`
                raise StoreDown
            call, start = await revive(record["call"])
            taken = record | {"owner": replica}
            if await self._records.update(key, partial(_replace, record, taken), self._stream_ttl(call)) == taken:
                if not is_here():
                    await self._return_to_review(call, start, record)
                return replica
        raise StoreDown

    async def _return_to_review(self, call: Call, start: _Start, record: Json) -> None:
        is_ready = asyncio.get_running_loop().create_future()
        call.review_link = link = link_of(record)
        link.on_ready = partial(resolve, is_ready)
        self._link_labels[call] = record["label"]
        await asyncio.wait([is_ready, start()], return_when=asyncio.FIRST_COMPLETED)

    # A replica that gets a message about a waiting call.

    async def find(self, place: str, revive: Revival) -> str | None:
        """Names the living replica that has or had the call. If it still waits and has none, this one takes it."""
        owner = await self._search(place, lambda: self._find(place, revive))
        await self.refuse_if_left(place)
        return owner

    async def _search(self, name: str, find: Callable[[], Coroutine[Any, Any, str | None]]) -> str | None:
        if name not in self._searches:  # an answer and a resumed stream often come together
            self._searches[name] = search = spawn(find())
            search.add_done_callback(lambda _: self._searches.pop(name))
        return await asyncio.shield(self._searches[name])

    async def refuse_if_left(self, place: str) -> None:
        """It waits first, because the replica that relayed a message takes the call only when this one has gone."""
        if place in self._left:
            await self._has_gone.wait()
            raise StoreDown

    async def _find(self, place: str, revive: Revival) -> str | None:
        key, membership = waiting_key(place), self._membership
        for _ in range(_MAX_ATTEMPTS):
            waiting_here = self._by_place.get(place)
            if (record := await self._records.read(key)) is None:
                return None
            owner: str = record["owner"]
            if owner != membership.replica and waiting_here is not None:
                waiting_here.leave()
            if not self._claims.is_unused(key, record):
                if await membership.status_of(owner) != "dead":
                    return owner
                if record["spent"]:
                    return None
            left = max(label["expires_at"] for _, label in record["questions"] if label) - self._clock.wall()
            if left <= 0:
                return None
            if self._is_leaving:
                raise StoreDown
            call, start = await revive(record["call"])
            route, call.placement.server = self.routes[call.route], record.get("server")
            route.pipeline.switch.check_server(call)
            if await self._claims.take_over(key, record, left + route.settings.timeouts.repeat):
                await self._carry_on(call, start, place, record)
                return membership.replica
        raise StoreDown

    async def _carry_on(self, call: Call, start: _Start, place: str, record: Json) -> None:
        """Returns when the call's questions are open again, or the call has ended."""
        has_asked, server_round = asyncio.get_running_loop().create_future(), record["server_round"]
        self._inherited[call] = _Inheritance(
            place, record["call"], server_round, list(record["questions"]), has_asked, server_round is None
        )
        self._latest_round[call] = record["round"]
        self._metrics.takeovers.labels(call.route, "continue").inc()
        await asyncio.wait([has_asked, start()], return_when=asyncio.FIRST_COMPLETED)

    def inherited_place(self, call: Call) -> Json | None:
        return self._inherited[call].description if call in self._inherited else None

    def inherited_round(self, call: Call) -> Json | None:
        return self._inherited[call].server_round if call in self._inherited else None

    def lacks_confirmation(self, call: Call) -> bool:
        return call in self._inherited and self._inherited[call].lacks_confirmation

    def inherited_label(self, call: Call, question: Question, place: str) -> Json | None:
        if (link := _link_asked_by(call, question)) is not None:
            return self._link_labels.get(call) if link.is_open else None
        if (inherited := self._inherited.get(call)) is None:
            return None
        resolve(inherited.has_asked)
        round_ = self._rounds.get(call)
        if round_ is None or round_.server_round is not inherited.server_round or place != inherited.place:
            return None  # a later question with the same words must not get an earlier one's answer
        digest = asked_digest(question)
        for index, (asked, label) in enumerate(inherited.questions):
            if asked == digest:
                del inherited.questions[index]
                return label if isinstance(label, dict) else None
        return None
