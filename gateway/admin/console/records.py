"""What the console remembers of a call. It holds no payload but text that `Payloads` has cleared."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gateway.exchange.question import Question
from gateway_rules import Rule

LONGEST_NAME = 200


@dataclass(slots=True, eq=False)
class Asked:
    at: float
    method: str
    is_url: bool
    # How the server put it, if not in the usual way of its era.
    by: Literal["error", "task"] | None
    payload: str | None
    # Only while it is unsettled and its call runs.
    question: Question | None
    # It came so soon after the one before that a modern client gets both in one result.
    joins_round: bool = False


@dataclass(slots=True, eq=False)
class Answer:
    asked: Asked
    action: str
    # What the server was sent: the action, or `error` in place of a malformed answer. None if nothing.
    delivered: str | None = None


@dataclass(slots=True)
class Answered:
    """One message of the client's. A retry can hold several answers."""

    at: float
    answers: list[Answer]


@dataclass(slots=True)
class Dropped:
    """A question that ended without the client's answer: the server withdrew it, or the gateway refused it."""

    at: float
    asked: Asked
    is_refused: bool


@dataclass(slots=True)
class Notified:
    """A run of notifications, counted by method and by whether the client had asked for their kind."""

    at: float
    counts: dict[tuple[str, bool], int] = field(default_factory=dict)


@dataclass(slots=True)
class BecameTask:
    at: float


@dataclass(slots=True)
class Omitted:
    at: float
    count: int = 0


Event = Asked | Answered | Dropped | Notified | BecameTask | Omitted


class Ending(NamedTuple):
    # `interrupted` is a cancellation, `fault` the gateway's error, and `unsent` one that the server did not act on.
    kind: Literal["ok", "tool_error", "error", "input_required", "task", "fault", "unsent", "interrupted"]
    # An error's code, a fault's reason, or the methods of the input requests.
    detail: str = ""
    message: str = ""

    @property
    def failed(self) -> bool:
        return self.kind not in ("ok", "input_required", "task")


OK = Ending("ok")


class Record(NamedTuple):
    """Kept as a plain tuple, which is quicker to make."""

    number: int
    route: str
    method: str
    name: str | None
    client: str | None
    client_revision: str
    server_revision: str | None
    is_retry: bool
    started: float
    ended: float | None
    ending: Ending | None
    events: Sequence[Event]
    rules: Sequence[Rule]
    operator_rules: Sequence[str]
    request_payload: str | None
    ending_payload: str | None

    @property
    def is_waiting(self) -> bool:
        return any(isinstance(event, Asked) and event.question is not None for event in self.events)

    @property
    def questions(self) -> int:
        return sum(isinstance(event, Asked) for event in self.events)
