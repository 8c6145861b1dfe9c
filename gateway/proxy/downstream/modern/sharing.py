"""What a modern client's call tells other replicas, so that they can answer its retries or take it over."""

from collections.abc import Awaitable, Callable
from typing import Any

from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Question
from gateway.core.wire.codec import Json
from gateway.proxy.downstream.modern.rounds import CallRounds, Round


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
