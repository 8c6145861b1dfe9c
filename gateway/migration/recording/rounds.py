"""Joins the rounds that a modern client drives with a modern server, which arrive as separate calls."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.core.clock import Clock, Timer
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import codec, jsonrpc
from gateway.core.wire.codec import Json
from gateway.migration.recording.conversation import RecordedCall, RecordedQuestion

MAX_WAITING = 10_000
MAX_WAITING_BYTES = 64 * 2**20
MAX_QUESTIONS = 1_000
PATIENCE_SECONDS = 3600.0


@dataclass(slots=True, eq=False)
class Draft:
    """A conversation that has not ended."""

    conversation: RecordedCall
    started: float
    credentials: set[str] = field(default_factory=set, repr=False)
    # The latest round's questions, by the server's keys.
    open: dict[str, RecordedQuestion] = field(default_factory=dict)

    def add(self, asked: RecordedQuestion) -> None:
        if len(self.conversation.questions) < MAX_QUESTIONS:
            self.conversation.questions.append(asked)
        else:
            self.conversation.incomplete = "too_many_questions"

    def take_requests(self, requests: Json) -> None:
        earlier, self.open = self.open, {}
        for key, request in requests.items():
            if not isinstance(request, dict) or not isinstance(request.get("method"), str):
                continue
            asked, before = RecordedQuestion(request["method"], jsonrpc.object_at(request, "params")), earlier.get(key)
            if before is not None and before.answer is None and before.params == asked.params:
                asked = before  # the client left it out, so the server asks again
            else:
                self.add(asked)
            self.open[key] = asked

    def take_answers(self, answers: Json) -> None:
        for key, asked in self.open.items():
            if isinstance(answer := answers.get(key), dict):
                asked.answer = Outcome(answer)


class WaitingDrafts:
    """Drafts whose client is away answering, each under a digest of what its retry will bring."""

    def __init__(self, clock: Clock, give_up: Callable[[Draft], None]) -> None:
        self._clock = clock
        self._give_up = give_up
        self._by_key: dict[str, list[Draft]] = {}
        # Oldest first, with its key, its size and its expiry.
        self._entries: dict[Draft, tuple[str, int, Timer]] = {}
        self._bytes = 0

    def put(self, key: str, draft: Draft) -> None:
        size = len(codec.dumps(draft.conversation.as_json()))
        self._entries[draft] = (key, size, self._clock.call_later(PATIENCE_SECONDS, lambda: self._abandon(draft)))
        self._by_key.setdefault(key, []).append(draft)
        self._bytes += size
        while len(self._entries) > MAX_WAITING or self._bytes > MAX_WAITING_BYTES:
            self._abandon(next(iter(self._entries)))

    def take(self, key: str, answers: Json) -> Draft | None:
        """Equal calls of one caller may wait under one key. The latest is the likeliest to be still alive."""
        drafts = self._by_key.get(key)
        if not drafts:
            return None
        draft = next((draft for draft in reversed(drafts) if not draft.open.keys().isdisjoint(answers)), drafts[-1])
        self._remove(draft)
        return draft

    def close(self) -> None:
        for draft in list(self._entries):
            self._abandon(draft)

    def _abandon(self, draft: Draft) -> None:
        self._remove(draft)
        self._give_up(draft)

    def _remove(self, draft: Draft) -> None:
        key, size, expiry = self._entries.pop(draft)
        expiry.cancel()
        self._bytes -= size
        self._by_key[key].remove(draft)
        if not self._by_key[key]:
            del self._by_key[key]
