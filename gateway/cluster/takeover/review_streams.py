"""Lets a legacy client resume, on any replica, the stream on which it was sent a review's link.

`review-stream:DIGEST` names the review and the replica that has the stream. The call itself moves with its review, and
the stream only waits for it. So this record needs no claim: if it is lost or stale, nothing is answered or run twice.
"""

import asyncio
import contextlib

from gateway.cluster.store.records import MAX_KEPT_BYTES, Records
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.handover import WaitingPlace
from gateway.core.exchange.question import ReviewLink
from gateway.core.wire import codec
from gateway.core.wire.codec import Json


def review_stream_key(place: str) -> str:
    return f"review-stream:{codec.digest(place)}"


def link_of(record: Json) -> ReviewLink:
    return ReviewLink(record["case_id"], record["number"], is_open=record["label"] is not None)


class ReviewStream:
    """The owner's side of the record."""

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
