"""Recorded calls that only read. Sent before and after a round of another call, they show what the round changed."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from gateway.core.exchange.outcome import Outcome
from gateway.migration.paths import Place, any_index, spell
from gateway.migration.recording.conversation import RecordedCall
from gateway.migration.replay.baseline import Variation
from gateway.migration.replay.calls import CallReplayer, params_for
from gateway.migration.replay.diff import ABSENT, Change, Differ
from gateway.migration.replay.ids import CallIds
from gateway.migration.replay.outcomes import outcome_changes
from gateway.migration.replay.words import is_made_up, looks_generated, words_in

ANY_TIME, ANY_ID, ANY_ORDER, ANY_NUMBER = (
    Variation.model_validate({"path": "**", "as": kind}) for kind in ("time", "id", "order", "number")
)

Readings = list[tuple[RecordedCall, Outcome | None]]


@dataclass(slots=True, frozen=True, order=True)
class Effect:
    """A change in the data, without its ids and amounts, so that two runs on different data can have the same one."""

    read: str
    place: Place
    # The plain words that came and went, or the direction in which a number moved.
    how: tuple[str, ...]

    @property
    def where(self) -> str:
        return f"{spell(self.place)} of {self.read}"


async def read(replayer: CallReplayer, reads: list[RecordedCall]) -> Readings:
    """A failure is a reading too: it is how a read shows that a thing is gone."""
    clients, readings = replayer.clients, []
    for recorded in reads:
        played, params = clients.of(recorded), params_for(recorded, CallIds(replayer.ids, recorded.subject))
        ending = await clients.send(played, recorded.method, params, played)
        readings.append((recorded, ending if isinstance(ending, Outcome) else None))
    return readings


def effects_between(before: Readings, after: Readings) -> set[Effect]:
    differ = Differ(variations=[ANY_TIME, ANY_ORDER], is_trial=True)
    return {
        Effect(recorded.subject, any_index(change.place), _how(change))
        for (recorded, first), (_, second) in zip(before, after, strict=True)
        if first is not None and second is not None
        for change in outcome_changes(recorded.method, recorded.params, first, second, differ)
    }


def places_of(effects: set[Effect]) -> set[str]:
    return {effect.where for effect in effects}


def _how(change: Change) -> tuple[str, ...]:
    old, new = change.recorded, change.replayed
    if isinstance(old, int | float) and isinstance(new, int | float):
        return ("up" if new > old else "down",)
    before, after = _plain_words(old), _plain_words(new)
    return *sorted(f"-{word}" for word in before - after), *sorted(f"+{word}" for word in after - before)


def _plain_words(value: Any) -> Counter[str]:
    texts = (word.text for word in words_in([] if value is ABSENT else value))
    return Counter(text for text in texts if text[:1].isalpha() and not looks_generated(text) and not is_made_up(text))
