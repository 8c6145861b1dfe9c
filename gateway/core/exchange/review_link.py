"""What ties a client's request to the review whose link it was sent as a URL elicitation."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Question


@dataclass(slots=True)
class ReviewLink:
    """A call that enters the pipeline with one has come back for that review's result. It never reaches the server."""

    case_id: str = field(repr=False)
    # The number of the review's question that the link was last sent for.
    number: int
    # The URL elicitation itself, once this replica has asked it.
    question: Question | None = None
    # Ends the request here so that its client comes back for it. It is None if the client could not.
    let_go: Callable[[], None] | None = None
    # The id by which a legacy client would cancel the request.
    request_id: object = None

    # For a request that has come back: whether the elicitation is still open, or else the answer that came with it.
    is_open: bool = False
    answer: Outcome | None = None
    # Called once the request can take an answer to the elicitation.
    on_ready: Callable[[], object] = lambda: None
