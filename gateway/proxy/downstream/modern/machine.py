"""The states of a modern client's call, and the events that move it between them. No I/O and no time.

`ModernCall` in call.py drives this machine: it turns what happens into events, and runs each state's deadline.
"""

from enum import Enum, auto
from typing import Literal, NamedTuple


class CallState(Enum):
    RUNNING = auto()  # The client waits while the server works.
    GATHERING = auto()  # The server has asked a question, and more may follow at once.
    HOLDING = auto()  # A person acts at a URL, and the client's request is held open meanwhile.
    SAVING = auto()  # A round is being saved for other replicas. The client hears of it only afterwards.
    PARKED = auto()  # The client got `input_required`, and is away.
    DELIVERING = auto()  # A retry's answers are on their way to the server.
    ENDED = auto()  # The outcome is known, and is kept for repeated and late retries.


class CallEvent(Enum):
    ASKED = auto()  # The server has an open question.
    WITHDRAWN = auto()  # The server took back all its questions before they went out.
    URL_OPENED = auto()  # The client accepted a URL, and no question is open.
    NOTIFIED = auto()  # The server sent a notification about the call.
    ROUND_DUE = auto()  # It is time to send the client `input_required`.
    SAVED = auto()
    RETRIED = auto()  # The first retry of the latest round came.
    DELIVERED = auto()
    NOT_DELIVERED = auto()  # The server provably did not take an answer, so the client may send it again.
    EXPIRED = auto()  # No retry came in time.
    SERVER_SILENT = auto()  # The server neither took an answer nor refused it.
    FINISHED = auto()  # The handler returned or raised.
    INTERRUPTED = auto()  # The client hung up, a limit was reached, an answer was lost, or the gateway is stopping.


_S, _E = CallState, CallEvent
_ENDINGS = {_E.FINISHED: _S.ENDED, _E.INTERRUPTED: _S.ENDED}

# A move starts the new state's deadline, even if the state is the same. None ignores the event. An event that is not
# listed cannot happen in that state.
TRANSITIONS: dict[CallState, dict[CallEvent, CallState | None]] = {
    _S.RUNNING: {_E.ASKED: _S.GATHERING, _E.URL_OPENED: _S.HOLDING, _E.NOTIFIED: None, **_ENDINGS},
    _S.GATHERING: {
        _E.ASKED: _S.GATHERING,
        _E.WITHDRAWN: _S.RUNNING,
        _E.ROUND_DUE: _S.SAVING,
        _E.NOTIFIED: None,
        **_ENDINGS,
    },
    _S.HOLDING: {_E.ASKED: _S.GATHERING, _E.ROUND_DUE: _S.SAVING, _E.NOTIFIED: None, **_ENDINGS},
    # In the next three states, a new question waits for the next round.
    _S.SAVING: {_E.SAVED: _S.PARKED, _E.EXPIRED: _S.ENDED, _E.ASKED: None, _E.NOTIFIED: None, **_ENDINGS},
    _S.PARKED: {_E.RETRIED: _S.DELIVERING, _E.EXPIRED: _S.ENDED, _E.ASKED: None, _E.NOTIFIED: None, **_ENDINGS},
    _S.DELIVERING: {
        _E.DELIVERED: _S.RUNNING,
        _E.NOT_DELIVERED: _S.PARKED,
        _E.SERVER_SILENT: _S.ENDED,
        _E.NOTIFIED: _S.DELIVERING,
        _E.ASKED: None,
        **_ENDINGS,
    },
    # Work that was under way at the end may still report.
    _S.ENDED: dict.fromkeys([_E.ASKED, _E.NOTIFIED, _E.SAVED, _E.DELIVERED, _E.NOT_DELIVERED, *_ENDINGS]),
}


class Deadline(NamedTuple):
    # The setting under `timeouts` that says how long the state may last.
    timeout: Literal["silence", "question_window", "hold", "park", "repeat"]
    # What happens then. None if another part of the gateway runs the timer.
    event: CallEvent | None


DEADLINES = {
    # The bridge ends any call that its server is silent on, whatever the client's era.
    _S.RUNNING: Deadline("silence", None),
    _S.GATHERING: Deadline("question_window", _E.ROUND_DUE),
    # Clients give up on a request after about a minute, so they get a round with no questions before that.
    _S.HOLDING: Deadline("hold", _E.ROUND_DUE),
    # Both count from the start of the round, as the expiry in its `requestState` does.
    _S.SAVING: Deadline("park", _E.EXPIRED),
    _S.PARKED: Deadline("park", _E.EXPIRED),
    _S.DELIVERING: Deadline("silence", _E.SERVER_SILENT),
    # `ParkedCalls` then forgets the call.
    _S.ENDED: Deadline("repeat", None),
}


class CallMachine:
    """The state of one call."""

    def __init__(self) -> None:
        self.state = CallState.RUNNING

    def handle(self, event: CallEvent) -> Deadline | None:
        """Returns the deadline that starts now, or None if the event is ignored."""
        if event not in TRANSITIONS[self.state]:
            raise RuntimeError(f"A call that is {self.state.name} cannot take the event {event.name}.")
        if (following := TRANSITIONS[self.state][event]) is None:
            return None
        self.state = following
        return DEADLINES[following]
