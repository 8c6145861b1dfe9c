"""A running call that the gateway presents as a task, in the shape of its client's era.

| From           | Event                                        | To                  |
|----------------|----------------------------------------------|---------------------|
| working        | a question                                   | input_required      |
| input_required | the last question is answered or withdrawn   | working             |
| either         | a result                                     | completed           |
| either         | an error, a fault or expiry                  | failed              |
| either         | `tasks/cancel`, or the server cancels        | cancelled           |

For a legacy client, a result with `isError` makes it failed. The last three states are final.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime

from gateway.auth import scopes
from gateway.core.clock import Clock, resolve
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Question
from gateway.core.exchange.task_faults import CANCELLED_REASON
from gateway.core.wire import codec, mcp, tasks
from gateway.core.wire.codec import Json
from gateway.core.work import CallWork

_POLL_MILLISECONDS = 1000
_LONGEST_MESSAGE = 2000


class HeldTask:
    """A running call that the client knows as a task. It is the call's channel, and keeps its questions and outcome."""

    def __init__(
        self, task_id: str, call: Call, work: "asyncio.Future[Outcome]", ttl: float, clock: Clock, max_questions: int
    ) -> None:
        self.id = task_id
        self.call = call
        self.owner = call.caller.owner
        self.scopes = scopes.needed_by(call)
        self.ttl = ttl
        self.status = tasks.WORKING
        self.questions: dict[str, Question] = {}
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.on_collect: Callable[[HeldTask], None] = lambda task: None
        # Told of each change of the status, the message or the questions.
        self.watchers: list[Callable[[HeldTask], None]] = []
        # Whether the route no longer holds it, and who is told when that happens.
        self.is_forgotten = False
        self.on_forget: list[Callable[[], object]] = []
        # Takes the server's notifications, where the client's era has a place for them.
        self.on_notification: Callable[[str, Json], None] | None = None
        # The `LegacyView` that serves the task, if its client is a legacy one.
        self.view: object = None
        self._work = CallWork(call, work, self._finish, self.call.drop_arguments)
        self._clock = clock
        self._max_questions = max_questions
        self._message: str | None = None
        self._final_message: str | None = None
        self._created = self._updated = clock.wall()
        self._asked: Counter[str] = Counter()
        # The outcome is kept as text, which is smaller and has a known size.
        self._ending = b""
        self._is_error = False

    def collect(self) -> None:
        """The client has seen the task's state. If that is how it ended, the task may give way to others."""
        if self.is_over:
            self.on_collect(self)

    def mark_forgotten(self) -> None:
        self.is_forgotten = True
        while self.on_forget:
            self.on_forget.pop()()

    @property
    def is_over(self) -> bool:
        return self.status in tasks.TERMINAL

    @property
    def size(self) -> int:
        return len(self._ending)

    def notify(self, method: str, params: Json) -> None:
        if self.is_over:
            return
        if self.on_notification is not None:
            self.on_notification(method, params)
        elif method == mcp.PROGRESS:
            self.report(_progress_text(params))

    def ask(self, question: Question) -> None:
        if self.is_over:
            return  # the upstream releases the server when the cancellation reaches it
        if len(self.questions) >= self._max_questions:
            question.refuse(f"More than {self._max_questions} questions are open (limits.max_questions).")
            return
        self._asked[question.kind] += 1
        key = f"{question.kind}_{self._asked[question.kind]}"
        self.questions[key] = question
        question.when_settled(lambda _: self._settled(key))
        self._change(tasks.INPUT_REQUIRED)

    def _settled(self, key: str) -> None:
        if self.questions.pop(key, None) is not None:
            self._change(tasks.INPUT_REQUIRED if self.questions else tasks.WORKING)

    def report(self, message: str | None, *, is_last: bool = False) -> None:
        """Takes a status message from the server. Only the last one stays on the finished task."""
        message = message and message[:_LONGEST_MESSAGE]
        if is_last:
            self._final_message = message
        elif message and message != self._message and not self.is_over:
            self._message = message
            self._change(self.status)

    def interrupt(self, why: str, fault: Fault) -> None:
        if self._work.interrupt(why):
            self._final_message = None
            self._finish(fault)

    def _finish(self, ending: Outcome | Fault) -> None:
        outcome = Outcome.of(ending)
        has_failed = outcome.failed if self.call.client.era == "legacy" else outcome.is_error
        status = tasks.FAILED if has_failed else tasks.COMPLETED
        if isinstance(ending, Fault) and ending.reason == CANCELLED_REASON:
            status = tasks.CANCELLED
        self._ending, self._is_error = codec.dumps(outcome.body), outcome.is_error
        self._message = self._final_message or (
            outcome.body["message"][:_LONGEST_MESSAGE] if outcome.is_error else None
        )
        self.questions.clear()
        resolve(self.ended)
        self._change(status)

    def _change(self, status: str) -> None:
        self.status, self._updated = status, self._clock.wall()
        for watcher in list(self.watchers):
            watcher(self)

    def summary(self) -> Json:
        task: Json = {
            "taskId": self.id,
            "status": self.status,
            "createdAt": _timestamp(self._created),
            "lastUpdatedAt": _timestamp(self._updated),
        }
        if self._message is not None:
            task["statusMessage"] = self._message
        ttl, poll = ("ttl", "pollInterval") if self.call.client.era == "legacy" else ("ttlMs", "pollIntervalMs")
        return task | {ttl: round(self.ttl * 1000), poll: _POLL_MILLISECONDS}

    def details(self) -> Json:
        """The task as a modern client sees it, with the questions, the result or the error."""
        task = self.summary()
        if self.status == tasks.INPUT_REQUIRED:
            task["inputRequests"] = {key: {"method": q.method, "params": q.params} for key, q in self.questions.items()}
        elif self.status in (tasks.COMPLETED, tasks.FAILED):
            task["error" if self._is_error else "result"] = codec.LazyObject(self._ending)
        return task

    def outcome(self) -> Outcome:
        return Outcome(codec.loads(self._ending), self._is_error)


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _progress_text(params: Json) -> str | None:
    message, progress, total = params.get("message"), params.get("progress"), params.get("total")
    if isinstance(message, str) and message:
        return message
    if not isinstance(progress, int | float):
        return None
    return " of ".join(codec.dumps_text(number) for number in (progress, total) if isinstance(number, int | float))
