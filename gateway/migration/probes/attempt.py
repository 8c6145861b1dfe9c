"""One run of a recorded call, round by round, which can stop at an approval and go on in some other way."""

from dataclasses import replace

from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import jsonrpc
from gateway.core.wire.codec import Json
from gateway.migration.driver import client_of
from gateway.migration.recording.conversation import RecordedCall, RecordedQuestion
from gateway.migration.replay.calls import CallReplayer, params_for
from gateway.migration.replay.clients import RecordedClients
from gateway.migration.replay.comparison import Comparison, log_level_for
from gateway.migration.replay.ids import CallIds
from gateway.proxy.upstream.target import declared_capabilities
from gateway_rules import LATEST

Ending = Outcome | Fault


class Attempt:
    def __init__(self, replayer: CallReplayer, recorded: RecordedCall, approval: RecordedQuestion) -> None:
        self.ids = CallIds(replayer.ids, recorded.subject)
        self.params = params_for(recorded, self.ids)
        # Once the server has asked for the approval: its state, the recorded answers, and the approval's key in them.
        self.state: str | None = None
        self.answers: Json = {}
        self.key = ""
        self.rounds = 0
        # The recorded question behind each key that the server has used.
        self.asked: dict[str, RecordedQuestion] = {}
        # Whether the server went on to ask something else after the approval.
        self.has_asked_more = False
        self.replayer = replayer
        self._clients = replayer.clients
        self._approval = approval
        capabilities = declared_capabilities(client_of(recorded.client_revision, recorded.capabilities), LATEST)
        self._recorded = replace(recorded, client_revision=LATEST, capabilities=capabilities, session=None)
        differ = replayer.criteria.differ(recorded, self.ids)
        self.comparison = Comparison(recorded, self._clients.of(recorded).roots, differ, replayer.criteria)
        self.heard = self.comparison.heard

    async def send(self, retry: Json, *, to: RecordedClients | None = None, params: Json | None = None) -> Ending:
        clients, recorded = to or self._clients, self._recorded
        level = log_level_for(recorded.notifications)
        self.rounds += 1
        return await clients.send(
            clients.of(recorded), recorded.method, params or self.params, self.comparison, level, retry
        )

    async def reach_approval(self, to: RecordedClients | None = None) -> Ending | None:
        """None once the server has asked for it. Otherwise, how the call ended instead."""
        return await self._go_on(await self.send({}, to=to), to)

    async def answer(
        self, answer: Json | None = None, *, state: str | None = None, to: RecordedClients | None = None
    ) -> Ending:
        """Sends the recorded answers and the server's state, but for what is given, and follows the call to its end."""
        answers = self.answers | ({} if answer is None else {self.key: self.ids.replaced(answer, ("params",))})
        ending = await self.send(self.retry_with(answers, state), to=to)
        return await self._go_on(ending, to) or ending

    def retry_with(self, answers: Json, state: str | None = None) -> Json:
        state = self.state if state is None else state
        return ({"inputResponses": answers} if answers else {}) | ({} if state is None else {"requestState": state})

    async def _go_on(self, ending: Ending, to: RecordedClients | None) -> Ending | None:
        """Gives the recorded answers until the approval is asked for, or a question has none."""
        while isinstance(ending, Outcome) and ending.needs_input:
            state = ending.body.get("requestState")
            self.state, self.answers, approval_key = state if isinstance(state, str) else None, {}, None
            requests = jsonrpc.object_at(ending.body, "inputRequests")
            for key in requests:
                request = jsonrpc.object_at(requests, key)
                method = str(request.get("method"))
                asked, answer = self.comparison.answer_to(method, jsonrpc.object_at(request, "params"))
                if answer.is_error or (asked is None and "roots" not in answer.body):
                    return ending
                self.answers[key] = answer.body
                if asked is not None:
                    self.asked[key] = asked
                    self.has_asked_more = bool(self.key) and asked is not self._approval
                approval_key = key if asked is self._approval else approval_key
            if approval_key is not None:
                self.key = approval_key
                return None
            if self.rounds > self._clients.driver.settings.limits.max_rounds:
                return ending
            ending = await self.send(self.retry_with(self.answers), to=to)
        return ending
