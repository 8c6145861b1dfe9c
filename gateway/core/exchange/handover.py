"""What lets another replica carry on a call whose own replica has gone."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from gateway.core.exchange.call import Call
from gateway.core.exchange.question import Question
from gateway.core.wire.codec import Json


@dataclass(slots=True, frozen=True)
class WaitingPlace:
    """Where a call's questions wait for their answers: on a legacy client's stream, or in a review."""

    # An answer that reaches any replica leads to this name.
    name: str
    # Gives what that replica needs to start the call again at this place.
    describe: Callable[[], Json]
    # Ends the call here without a word to its client or its server.
    let_go: Callable[[], None]
    # How long after the last answer the client may come for the outcome.
    keep: float


def stream_place(session_id: str, stream: str) -> str:
    return f"stream/{session_id}/{stream}"


def review_place(case_id: str) -> str:
    return f"review/{case_id}"


class Handover:
    """This form is for a gateway with no store, whose calls never move. cluster/handover.py has the other."""

    # A request that is open on a legacy server. Another replica can resume its stream.

    def offer_request(self, call: Call, describe: Callable[[], Json | None]) -> None:
        """`describe` says how to pick the request up as it then stands, or gives None if that is impossible."""

    def withdraw_request(self, call: Call) -> Callable[[], Awaitable[bool]] | None:
        """Ends the offer. If this returns a check, the server may hear no more of the call unless the check passes."""
        return None

    def inherited_request(self, call: Call) -> Json | None:
        """Another replica's description. The request is then already running, and must not be sent again."""
        return None

    # A wait for answers, with nothing open on the server. Another replica can ask the same questions again.

    def waiting(
        self, call: Call, questions: Sequence[Question], server_round: Json | None
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Wraps the wait. It raises a `Fault` at its end unless this replica alone may act on the answers.

        `server_round` is a modern server's `input_required` result, or None for the gateway's own confirmation.
        """
        return contextlib.nullcontext()

    def wants_question(self, call: Call, question: Question) -> bool:
        """Whether the question is part of a wait that could move, so that `note_question` is worth calling."""
        return False

    def note_question(self, call: Call, question: Question, place: WaitingPlace, label: Json) -> None:
        """`label` is what its answer will name the question by. It includes `expires_at`."""

    def answering(self, place: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Wraps the giving of an answer, and ends once its giver may be told that it was accepted.

        If the call has left this replica by then, the answer must follow it. It raises a `Fault` if the answer is lost.
        """
        return contextlib.nullcontext()

    def note_change(self, call: Call) -> None:
        """The call's place would now describe it otherwise."""

    def can_move(self, call: Call) -> bool:
        """Whether another replica could carry on the call as it now waits."""
        return False

    def inherited_place(self, call: Call) -> Json | None:
        """What the call's place described, on the replica that this one took the call from."""
        return None

    def inherited_round(self, call: Call) -> Json | None:
        """Another replica's `server_round`. The call goes on from there, and must not be sent again."""
        return None

    def inherited_label(self, call: Call, question: Question, place: str) -> Json | None:
        """The label that this question had on the other replica, if it was still open there."""
        return None

    def lacks_confirmation(self, call: Call) -> bool:
        """Whether the call waited for a confirmation on another replica, and has not had one here."""
        return False

    def was_sent_elsewhere(self, call: Call) -> bool:
        return self.inherited_request(call) is not None or self.inherited_round(call) is not None

    # A request that was sent a review's link. The call moves with its review, and the request follows by itself.

    def note_return(self, call: Call, can_leave: Callable[[], bool]) -> None:
        """The request has come back to its review here. `can_leave` says whether the review is on another replica."""

    def forget_link(self, call: Call) -> None:
        """The request has ended."""


NO_HANDOVER = Handover()
