"""Follows a modern server's task to an ordinary outcome."""

from functools import partial

from gateway.config.limits import LimitSettings
from gateway.core.exchange.faults import Fault, UnknownOutcome
from gateway.core.exchange.input_requests import InputRequests, refused, too_many_questions, too_many_rounds
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Question
from gateway.core.exchange.task_faults import cancelled
from gateway.core.wire import jsonrpc, tasks
from gateway.core.wire.codec import Json
from gateway.proxy.bridge.relay import Relay
from gateway.proxy.bridge.server_tasks.polling import Polling


class ModernServerTask:
    """One task of a modern server. Its input requests become questions, and `tasks/update` carries the answers."""

    def __init__(self, relay: Relay, polling: Polling, inputs: InputRequests, limits: LimitSettings) -> None:
        self._relay = relay
        self._polling = polling
        self._inputs = inputs
        self._limits = limits
        self._rounds = 0
        # A server may list a key for a while after its answer, and never uses it for another request.
        self._seen: set[str] = set()
        self._open: dict[str, Question] = {}
        self._answers: Json = {}
        self._refusal: Fault | None = None

    async def follow(self, created: Json) -> Outcome:
        polling = self._polling
        polling.begin(created)
        try:
            while True:
                await polling.refresh()
                if polling.status in tasks.TERMINAL:
                    break
                self._ask(jsonrpc.object_at(polling.state, "inputRequests"))
                await polling.pause()
                await self._send_answers()
        except BaseException:
            self._withdraw_all_but({})
            await polling.leave()
            raise
        self._withdraw_all_but({})  # a decision at a URL ends the task with no answer
        self._inputs.complete_all_but({})
        return self._outcome()

    def _ask(self, requests: Json) -> None:
        if len(requests) > self._limits.max_questions:
            raise too_many_questions(len(requests))
        self._withdraw_all_but(requests)
        if requests:
            self._inputs.complete_all_but(requests)
        questions: dict[str, Question] = {}
        for key, request in requests.items():
            if key in self._seen:
                continue
            self._seen.add(key)
            if (consent := self._inputs.consent_to(request)) is not None:
                self._answers[key] = consent
            else:
                questions[key] = self._inputs.question(request, partial(self._answered, key))
        self._rounds += bool(questions)
        if self._rounds > self._limits.max_rounds:
            raise too_many_rounds(self._limits.max_rounds)
        self._open |= questions
        for question in questions.values():
            self._relay.ask(question)

    def _answered(self, key: str, answer: Outcome) -> None:
        if (question := self._open.pop(key, None)) is None:
            return
        if answer.is_error:
            self._refusal = refused(question.method, answer)
        else:
            self._answers[key] = answer.body
        self._polling.wake()

    def _withdraw_all_but(self, requests: Json) -> None:
        for key in self._open.keys() - requests.keys():
            self._open.pop(key).withdraw()
            self._seen.discard(key)  # polls may be stale, so it can be listed again

    async def _send_answers(self) -> None:
        if self._refusal is not None:
            raise self._refusal
        answers, self._answers = self._answers, {}
        if answers and (outcome := await self._polling.request(tasks.UPDATE, {"inputResponses": answers})).is_error:
            await self._polling.refresh()
            if self._polling.status not in tasks.TERMINAL:
                code = outcome.code  # its message may quote the answer
                raise Fault("answer_refused", f"The server refused the answer with {code}, so its task was cancelled.")

    def _outcome(self) -> Outcome:
        state = self._polling.state
        if self._polling.status == tasks.CANCELLED:
            raise cancelled("the server")
        member = "result" if self._polling.status == tasks.COMPLETED else "error"
        if not isinstance(state.get(member), dict):
            raise UnknownOutcome(f"the server's task is {self._polling.status}, and has no {member}")
        return Outcome.of_response({member: state[member]})
