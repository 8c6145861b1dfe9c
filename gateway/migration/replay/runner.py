"""Sends the recorded calls one after another, each as the kind of client that made it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from gateway.config.settings import Settings
from gateway.exchange.call import Call, Caller, Client, ClientSession
from gateway.exchange.faults import Fault, NotDelivered
from gateway.exchange.outcome import Outcome
from gateway.exchange.question import Question, no_answer
from gateway.migration.driver import Answering, Driver, client_of
from gateway.migration.recording.conversation import Conversation
from gateway.migration.recording.redaction import Redactor
from gateway.migration.replay.comparison import Comparison
from gateway.migration.replay.diff import Differ
from gateway.migration.replay.results import Results
from gateway.migration.replay.selection import Selection, reason_to_skip
from gateway.migration.text import quoted
from gateway.wire import codec, mcp
from gateway.wire.codec import Json
from gateway_rules.edit import without, without_inside

_TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
_SESSIONS_OVER_HTTP = 256
_MOST_CURSORS = 1000
# Fewer may be the server refusing particular calls.
_UNDELIVERED_IN_A_ROW = 5


def with_few_sessions(settings: Settings) -> Settings:
    """A long recording has many callers, and the default cap would keep a session for thousands of them."""
    [(name, route)] = settings.routes.items()
    if route.upstream.url is None or route.sessions.max_total is not None:
        return settings
    sessions = route.sessions.model_copy(update={"max_total": _SESSIONS_OVER_HTTP})
    return settings.model_copy(update={"routes": {name: route.model_copy(update={"sessions": sessions})}})


@dataclass(slots=True)
class _RecordedClient:
    """One recorded client, so that calls which shared a session's state share it again."""

    client: Client
    caller: Caller
    session: ClientSession | None = None
    roots: list[Any] | None = None

    async def answer(self, question: Question) -> Outcome:
        """Answers a question that comes outside any call."""
        if question.method == mcp.LIST_ROOTS and self.roots is not None:
            return Outcome({"roots": self.roots})
        return no_answer(question.method, "The recording holds no answer to this question.")


class Replay:
    """One run of a recording against a server."""

    def __init__(self, driver: Driver, differ: Differ, redactor: Redactor, timeout: float) -> None:
        self._driver = driver
        self._differ = differ
        self._redactor = redactor
        self._timeout = timeout
        self._clients: OrderedDict[Hashable, _RecordedClient] = OrderedDict()
        self._most_clients = max(1, driver.pipeline.upstream.target.pool.max_total // 2)
        # The new server's cursor for each recorded one.
        self._cursors: OrderedDict[str, object] = OrderedDict()
        self._undelivered = 0
        self._has_delivered = False

    async def run(self, selection: Selection, results: Results, on_progress: Callable[[], object]) -> None:
        try:
            for line, conversation in selection:
                await self._replay(line, conversation, results)
                if results.stopped:
                    return
                on_progress()
            if not results.totals["same"] + results.totals["different"]:
                results.stopped = "Every call was skipped, so nothing was compared."
        finally:
            while self._clients:
                self._close_oldest()

    async def _replay(self, line: int, recorded: Conversation, results: Results) -> None:
        params = without(recorded.params, "task")
        reason = reason_to_skip(recorded)
        if reason is None and recorded.method in mcp.LISTS and (cursor := params.get("cursor")) is not None:
            params = params | {"cursor": self._cursors.get(codec.digest([recorded.method, cursor]))}
            reason = "the page before it was not replayed" if params["cursor"] is None else None
        if reason is not None:
            results.add(line, recorded, "skipped", {"reason": reason})
            return
        sender = self._client_of(recorded)
        comparison = Comparison(recorded, sender.roots, self._differ, self._redactor)
        ending = await self._send(sender, recorded.method, params, comparison, results)
        self._undelivered = self._undelivered + 1 if isinstance(ending, NotDelivered) else 0
        is_hopeless = not self._has_delivered or self._undelivered >= _UNDELIVERED_IN_A_ROW
        if isinstance(ending, NotDelivered) and ending.reason != "forbidden" and is_hopeless:
            results.stopped = f"Stopped at line {line}: {ending.message}"
            return
        self._has_delivered = True
        self._note_cursor(recorded, ending)
        if differences := comparison.differences(ending):
            arguments = self._redactor.value(recorded.params.get("arguments") or {}, ("params", "arguments"))
            results.add(line, recorded, "different", {"arguments": quoted(arguments), "differences": differences})
        else:
            results.add(line, recorded, "same", {})

    async def _send(
        self, sender: _RecordedClient, method: str, params: Json, comparison: Comparison, results: Results
    ) -> Outcome | Fault:
        driver = self._driver
        call = Call(driver.route, method, params, sender.caller, sender.client)
        try:
            if sender.client.era == "legacy" and sender.session is None:
                sender.session = await driver.open_session(sender.client, sender.caller, Answering(sender.answer))
            call.session = sender.session
            return await driver.run(call, Answering(comparison.answer), self._timeout)
        except Fault as fault:
            if fault.reason == "timeout" and sender.session is not None:
                sender.session.close()  # the call may still ask, and its question must not get the next call's answer
                sender.session = None
            return Outcome(fault.as_error(), is_error=True) if fault.reason == "missing_capability" else fault
        finally:
            if call.server is not None:
                results.revisions.add(call.server.revision)

    def _client_of(self, recorded: Conversation) -> _RecordedClient:
        key = (
            recorded.caller,
            recorded.session,
            recorded.client_revision,
            recorded.client_name,
            codec.digest(recorded.capabilities),
        )
        if (sender := self._clients.get(key)) is None:
            if len(self._clients) >= self._most_clients:
                self._close_oldest()
            # Without the extension, a call that becomes a task still ends in its outcome.
            capabilities = without_inside(recorded.capabilities, "extensions", _TASKS_EXTENSION)
            client = client_of(recorded.client_revision, capabilities, recorded.client_name)
            runs_once = self._driver.settings.sessions.max_total == 1
            caller = self._driver.caller() if runs_once or not recorded.caller else self._driver.caller(recorded.caller)
            sender = self._clients[key] = _RecordedClient(client, caller)
        self._clients.move_to_end(key)
        for roots in (
            recorded.roots,
            *(_roots_in(asked.answer) for asked in recorded.questions if asked.method == mcp.LIST_ROOTS),
        ):
            if roots is not None:
                sender.roots = roots
        return sender

    def _close_oldest(self) -> None:
        _, sender = self._clients.popitem(last=False)
        if sender.session is not None:
            sender.session.close()

    def _note_cursor(self, recorded: Conversation, ending: Outcome | Fault) -> None:
        cursor = recorded.outcome and recorded.outcome.body.get("nextCursor")
        if cursor is not None and recorded.method in mcp.LISTS and isinstance(ending, Outcome):
            self._cursors[codec.digest([recorded.method, cursor])] = ending.body.get("nextCursor")
            if len(self._cursors) > _MOST_CURSORS:
                self._cursors.popitem(last=False)


def _roots_in(answer: Outcome | None) -> list[Any] | None:
    roots = None if answer is None else answer.body.get("roots")
    return roots if isinstance(roots, list) else None
