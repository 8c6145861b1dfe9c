"""The questions of one call, which answers each round took, and what other replicas are told. No I/O and no time."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import ClientFault, Fault, StateFault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import PreparedAnswer, Question
from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json

# A client repeats its latest retry, so older rounds only take up memory.
_ROUNDS_KEPT = 4
_LONGEST_KEY = 100


@dataclass(slots=True)
class Round:
    """One `input_required` result, and what became of it."""

    number: int
    keys: tuple[str, ...]
    # A digest of each answer that the retry brought. None until the round is spent.
    given: dict[str, str] | None = None
    # The same for the answers that reached the server, which stay given even if the retry then failed.
    delivered: dict[str, str] = field(default_factory=dict)
    # What the retry was told.
    reply: Outcome | Fault | None = None

    def digests(self, answers: Json) -> dict[str, str]:
        """Raises if they contradict what the round has already taken. Unknown keys count for nothing."""
        given = {key: codec.digest(answers[key]) for key in self.keys if key in answers}
        contradicts = any(given.get(key, digest) != digest for key, digest in self.delivered.items())
        if contradicts or (self.given is not None and given != self.given):
            raise spent()
        return given


@dataclass(slots=True)
class Delivery:
    """An answer that has been checked, and is ready to go to the server."""

    key: str
    answer: PreparedAnswer
    opens_url: bool


class CallRounds:
    """The open questions and the recent rounds of one call."""

    def __init__(self, state_id: str | None = None) -> None:
        self._given_id = state_id
        self.questions: dict[str, Question] = {}
        # The number of the latest round, and when it expires. Both are 0 before the first.
        self.latest = 0
        self.expires_at = 0.0
        # The round whose retry waits for its response.
        self.answering: Round | None = None
        # The client accepted a URL, and the server has asked nothing new since.
        self.waits_at_url = False
        self._rounds: dict[int, Round] = {}
        self.used_keys: set[str] = set()
        self._counts: dict[str, int] = {}

    @cached_property
    def state_id(self) -> str:
        """Names the call in its `requestState` and in the store, so a call that asks nothing never needs one.

        It is not `Call.id`, which logs and errors show.
        """
        return self._given_id or secrets.token_urlsafe(12)

    def add(self, question: Question) -> None:
        key = self._key_for(question)
        self.used_keys.add(key)
        self.questions[key] = question
        question.when_settled(lambda _: self.questions.pop(key))

    def _key_for(self, question: Question) -> str:
        fields = jsonrpc.object_at(question.params.get("requestedSchema"), "properties")
        key = next(iter(fields)) if question.method == mcp.ELICIT and len(fields) == 1 else ""
        # `__proto__` is no ordinary member in JavaScript.
        while not key or key in self.used_keys or len(key) > _LONGEST_KEY or key == "__proto__":
            self._counts[question.kind] = number = self._counts.get(question.kind, 0) + 1
            key = f"{question.kind}_{number}"
        return key

    def issue(self, expires_at: float, limit: int) -> Json:
        """Starts a round with every open question, and returns its `inputRequests`."""
        if self.latest >= limit:
            raise Fault("round_limit", f"The call was cancelled after {limit} rounds (limits.max_rounds).")
        if any(self.answering is None or key not in self.answering.keys for key in self.questions):
            self.waits_at_url = False
        self.latest, self.expires_at = self.latest + 1, expires_at
        self._rounds[self.latest] = Round(self.latest, tuple(self.questions))
        self._rounds.pop(self.latest - _ROUNDS_KEPT, None)
        return {key: {"method": asked.method, "params": asked.params} for key, asked in self.questions.items()}

    def inherit(self, round_: Round, used_keys: list[str], *, waits_at_url: bool) -> None:
        """Goes on from a round that another replica issued, and whose retry has just come."""
        self.latest, self.answering, self.waits_at_url = round_.number, round_, waits_at_url
        self._rounds[round_.number] = round_
        self.used_keys.update(used_keys)

    def get(self, number: int) -> Round:
        if number not in self._rounds:
            raise spent()
        return self._rounds[number]

    def size_of_replies(self) -> int:
        """The bytes of what earlier retries were told, which are kept for a repeat too."""
        return sum(size_of(round_.reply) for round_ in self._rounds.values() if round_.reply)

    def all_replied_to(self) -> tuple[Round, ...]:
        """The rounds that are kept, or none while any of them lacks its reply."""
        rounds = tuple(self._rounds.values())
        return rounds if all(round_.reply is not None for round_ in rounds) else ()

    def deliveries(self, round_: Round, answers: Json) -> list[Delivery]:
        """Raises for the first malformed answer, before any is sent."""
        deliveries = []
        for key in round_.keys:
            if key in answers and (question := self.questions.get(key)) is not None:
                if not isinstance(answer := answers[key], dict):
                    raise ClientFault("malformed_answer", f"The answer {key!r} in inputResponses must be an object.")
                opens_url = question.opens_url and answer.get("action") == "accept"
                deliveries.append(Delivery(key, question.prepare(Outcome(answer)), opens_url))
        return deliveries


def size_of(reply: Outcome | Fault) -> int:
    body = Outcome.of(reply).body
    return len(body.text if isinstance(body, codec.LazyObject) else codec.dumps(body))


def answers_of(retry: Call) -> Json:
    answers = (retry.retry or {}).get("inputResponses", {})
    if not isinstance(answers, dict):
        raise ClientFault("malformed_answer", "inputResponses must be an object.")
    return answers


def spent() -> StateFault:
    return StateFault("spent", "This round was already answered, and its answers cannot be changed.")


class CallSharing:
    """This form does nothing, for a gateway with no store. With a store, each call gets a `SharedCall` instead."""

    @property
    def can_be_taken_over(self) -> bool:
        return False

    def leave(self) -> None:
        """From now on this replica says nothing about the call, to the server or to the store."""

    def note_question(self, question: Question) -> None:
        """Sees each question before the client does."""

    def answers_to_carry(self) -> list[list[Any]] | None:
        """The answers so far, if `requestState` should carry them so that the call can be replayed."""
        return None

    def save_round(self, rounds: CallRounds, questions: Json, let_go: Callable[[], None]) -> Awaitable[object] | None:
        """Returns what to wait for before the client hears of the round. Calls `let_go` if the call is taken over."""
        return None

    def save_reply(self, state_id: str, round_: Round, reply: Outcome | Fault, size: int, *, is_late: bool) -> None:
        """Keeps what a round's retry was told. A late reply is for a retry that has not come yet."""
