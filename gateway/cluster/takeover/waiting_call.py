"""The records that an owner keeps up to date while a call waits with nothing open on the server.

`waiting:DIGEST` has all that another replica needs to ask the round's questions again.

`review-stream:DIGEST` lets a legacy client resume, on any replica, the stream on which it was sent a review's link. It
names the review and the replica that has the stream. The call itself moves with its review, and the stream only waits
for it. So this record needs no claim: if it is lost or stale, nothing is answered or run twice.
"""

import asyncio
import contextlib
from collections.abc import Sequence

from gateway.cluster.store.base import Store, StoreDown
from gateway.cluster.store.records import MAX_KEPT_BYTES, Records
from gateway.cluster.takeover.claims import SavedRound
from gateway.core.background import spawn
from gateway.core.clock import Clock, resolve
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.handover import WaitingPlace
from gateway.core.exchange.question import Question, ReviewLink
from gateway.core.wire import codec, mcp
from gateway.core.wire.codec import Json

_RETRY_SECONDS = 0.25


def waiting_key(place: str) -> str:
    """A place's name is a credential, and keys are not sealed."""
    return f"waiting:{codec.digest(place)}"


def asked_digest(question: Question) -> str:
    """The gateway makes up a new `elicitationId` each time."""
    params = mcp.apart_from_meta(question.params, "elicitationId")
    return codec.digest([question.method, params])


class WaitingCall:
    """One round of a call, at the place where its first question waits. It keeps the round's record up to date."""

    def __init__(self, questions: Sequence[Question], facts: Json, place: WaitingPlace, saved: SavedRound) -> None:
        """`facts` are the members of the record that stay the same."""
        self.place = place
        self.has_left = False
        # The round ended here without its answers being used, though its client had not cancelled it.
        self.has_failed = False
        # Done when this replica has claimed the round, or has given it up.
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._questions = questions
        self._facts = facts
        self._saved = saved
        self._labels: dict[Question, Json] = {}
        self._is_changed = self._is_stored = self._is_claiming = False
        self._saving: asyncio.Task[None] | None = None

    @property
    def has_open_questions(self) -> bool:
        return any(question.is_open for question in self._questions)

    @property
    def can_move(self) -> bool:
        open_ones = {question for question in self._questions if question.is_open}
        return self._is_stored and not self._is_claiming and bool(open_ones) and open_ones <= self._labels.keys()

    def has(self, question: Question) -> bool:
        return question in self._labels

    def add(self, question: Question, label: Json) -> None:
        self._labels[question] = label
        question.when_settled(lambda _: self.save_soon())
        self.save_soon()

    def save_soon(self) -> None:
        self._is_changed = True
        if self._saving is None or self._saving.done():
            self._saving = spawn(self._save())

    async def _save(self) -> None:
        while self._is_changed and not self._is_claiming and any(question.is_open for question in self._labels):
            self._is_changed = False
            # An answered question has no label. Answers are not stored, so another replica would ask it again.
            labels = [[asked_digest(asked), label if asked.is_open else None] for asked, label in self._labels.items()]
            record = self._facts | {"call": self.place.describe(), "questions": labels}
            self._is_stored = len(codec.dumps(record)) <= MAX_KEPT_BYTES and await self._saved.write(record)

    async def finish_saving(self) -> None:
        if self._saving is not None:
            await asyncio.wait([self._saving])

    async def until_answers_are_safe(self, store: Store) -> None:
        """Returns when the round is settled, or no replica could take it over and find an answered question open."""
        while not self.settled.done() and not all(question.is_open for question in self._questions):
            if self.has_open_questions and store.is_up:
                self.save_soon()
                await self.finish_saving()
                if not self._is_stored:
                    await self.leave_if_taken()
                if store.is_up and self.has_open_questions and not self._is_claiming:
                    return
            await asyncio.wait([self.settled], timeout=_RETRY_SECONDS)

    async def claim(self, clock: Clock, seconds: float) -> bool:
        """The client has given its answers and cannot give them again, so this outwaits a store that is down."""
        self._is_claiming = True
        await self.finish_saving()
        give_up_at = clock.now() + seconds
        while clock.now() < give_up_at:
            with contextlib.suppress(StoreDown):
                return await self._saved.claim()
            await asyncio.sleep(_RETRY_SECONDS)
        raise StoreDown

    async def leave_if_taken(self) -> None:
        if await self._saved.is_taken():
            self.leave()

    def leave(self) -> None:
        if not self.settled.done():
            self.has_left = True
            resolve(self.settled)
            self.place.let_go()


def review_stream_key(place: str) -> str:
    return f"review-stream:{codec.digest(place)}"


def link_of(record: Json) -> ReviewLink:
    return ReviewLink(record["case_id"], record["number"], is_open=record["label"] is not None)


class ReviewStream:
    """The stream on which a legacy client was sent a review's link. It keeps the stream's record up to date."""

    def __init__(self, records: Records, replica: str, link: ReviewLink, place: WaitingPlace, ttl: float) -> None:
        # What the answer to the latest link will name it by.
        self._label: Json | None = None
        # As of the latest link, because a stream that has been let go no longer has its name.
        self._description: Json = {}
        self._place = place
        self._records = records
        self._replica = replica
        self._link = link
        self._ttl = ttl
        self._writing = asyncio.Lock()

    def note_link(self, label: Json) -> None:
        self._label, self._description = label, self._place.describe()
        self.save_soon()

    def save_soon(self) -> None:
        self._records.in_background(self._save())

    async def _save(self) -> None:
        async with self._writing:
            link = self._link
            label = self._label if link.question is not None and link.question.is_open else None
            record = {"owner": self._replica, "case_id": link.case_id, "number": link.number, "label": label}
            record |= {"call": self._description}

            def unless_taken(current: Json | None) -> Json | None:
                return record if current is None or current["owner"] == self._replica else None

            if len(codec.dumps(record)) <= MAX_KEPT_BYTES:
                key = review_stream_key(self._place.name)
                with contextlib.suppress(Fault):  # it is saved when the store is back
                    if await self._records.update(key, unless_taken, self._ttl) == record:
                        await self._records.read(key, extend=self._ttl)  # an unchanged record is not written
