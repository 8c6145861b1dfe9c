"""A modern client's call, from its first request, through being parked, to its outcome.

| From     | Event                                  | To                                                    |
|----------|----------------------------------------|-------------------------------------------------------|
| attended | questions, or a long wait at a URL     | parked: the client gets `input_required`              |
| attended | the outcome, or the last hang-up       | ended                                                 |
| parked   | a retry of the latest round            | attended: its answers go to the server                |
| attended | the server refuses the retry's answers | parked, as before the retry                           |
| parked   | the outcome, or expiry                 | ended                                                 |
| ended    | a repeated or late retry               | ended: it gets what its round was told, or the ending |
"""

import asyncio
import secrets
from collections.abc import Awaitable
from typing import cast

from gateway.auth import scopes
from gateway.auth.identity import principal_of
from gateway.downstream.context import Context
from gateway.downstream.modern.lot import Lot
from gateway.downstream.modern.rounds import Delivery, Round, Rounds
from gateway.downstream.modern.state import State, digest_of, expired
from gateway.downstream.modern.told import ToldCall
from gateway.downstream.modern.waiter import Waiter, completed
from gateway.exchange.background import spawn
from gateway.exchange.call import Call
from gateway.exchange.clock import Timer
from gateway.exchange.faults import Fault, NotDelivered, UnknownOutcome, as_fault
from gateway.exchange.outcome import Outcome
from gateway.exchange.question import Question
from gateway.wire import codec, mcp, sealing
from gateway.wire.codec import Json


class RunningCall:
    # Most calls ask nothing, and never pay for these.
    id: str | None = None
    ending: Outcome | Fault | None = None
    _rounds: Rounds | None = None
    _answering: Round | None = None
    _timer: Timer | None = None
    _deadline = 0.0
    _size = 0
    # A round is being announced or answered, so the next must wait.
    _is_busy = False
    _waits_at_url = False

    def __init__(
        self,
        context: Context,
        lot: "Lot[RunningCall | ToldCall]",
        running: "set[RunningCall]",
        call: Call,
        waiter: Waiter,
    ) -> None:
        self.call = call
        self._context = context
        self._lot = lot
        self._running = running
        # As the client sent them, because a stage may replace the call's.
        self._params, self._client = call.params, call.client
        self._waiters: list[Waiter] = []
        self._attend(waiter)
        running.add(self)
        self._task: asyncio.Future[Outcome] | None = asyncio.ensure_future(self._run())
        self._task.add_done_callback(self._task_done)

    def _run(self) -> Awaitable[Outcome]:
        return self._context.handler(self.call, self)

    def notify(self, method: str, params: Json) -> None:
        for waiter in self._waiters:
            waiter.notify(method, params)

    def ask(self, question: Question) -> None:
        if self.ending is not None:
            return  # the upstream releases the server when the cancellation reaches it
        if self._rounds is None:
            self._rounds = Rounds()
        limit = self._context.settings.limits.max_questions
        if len(self._rounds.questions) >= limit:
            question.refuse(f"More than {limit} questions are open (limits.max_questions).")
            return
        self._rounds.add(question)
        self._plan_round()

    def _attend(self, waiter: Waiter) -> None:
        self._waiters.append(waiter)
        waiter.reply.on_hang_up = lambda: self._hung_up(waiter)

    def _hung_up(self, waiter: Waiter) -> None:
        if waiter in self._waiters:
            self._waiters.remove(waiter)
            if not self._waiters:
                self.interrupt("cancelled", UnknownOutcome("the call was cancelled when its client hung up"))

    def _set_timer(self, timer: Timer | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer

    def _plan_round(self) -> None:
        if not self._waiters or self._is_busy or self._rounds is None:
            return
        timeouts = self._context.settings.timeouts
        if self._rounds.questions:
            self._set_timer(asyncio.get_running_loop().call_later(timeouts.question_window, self._questions_gathered))
        elif self._waits_at_url:
            # Clients give up on a request after about a minute, and on a call after about ten rounds.
            self._set_timer(self._context.clock.call_later(timeouts.hold, self._issue_round))

    def _questions_gathered(self) -> None:
        assert self._rounds is not None
        if self._rounds.questions:
            self._waits_at_url = self._waits_at_url and not self._has_new_question()
            self._issue_round()
        else:  # the server withdrew them
            self._plan_round()

    def _has_new_question(self) -> bool:
        assert self._rounds is not None
        return self._answering is None or any(key not in self._answering.keys for key in self._rounds.questions)

    def _issue_round(self) -> None:
        assert self._rounds is not None
        context, call, limit = self._context, self.call, self._context.settings.limits.max_rounds
        try:
            self._lot.check_room(principal_of(call.caller.id))
            if self._rounds.latest >= limit:
                raise Fault("round_limit", f"The call was cancelled after {limit} rounds (limits.max_rounds).")
        except Fault as fault:
            self.interrupt(fault.reason, fault)
            return
        self.id = self.id or secrets.token_urlsafe(12)
        patience = call.park_timeout or context.settings.timeouts.park
        self._deadline = context.clock.now() + patience
        result: Json = {"resultType": "input_required"}
        if requests := self._rounds.issue():
            result["inputRequests"] = requests
        result["requestState"] = self._state(patience, replica=context.replica, call=self.id, round=self._rounds.latest)
        self._announce(result)

    def _announce(self, result: Json) -> None:
        self._park()
        self._tell(Outcome(completed(self.call, result)))

    def _state(self, patience: float, **whereabouts: object) -> str:
        context, call = self._context, self.call
        bound = (context.route, call.caller.owner, call.method, digest_of(self._params))
        whereabouts["needed_scopes"] = list(scopes.needed_by(call)) or None
        return State(*bound, round(context.clock.wall() + patience, 3), **cast(Json, whereabouts)).seal(context.sealer)

    def _park(self) -> None:
        assert self.id is not None
        clock = self._context.clock
        self._lot.park(self.id, principal_of(self.call.caller.id), self)
        self._set_timer(clock.call_later(self._deadline - clock.now(), lambda: self.interrupt("expired", expired())))

    def _tell(self, reply: Outcome | Fault) -> None:
        if self._answering is not None:
            self._answering.reply, self._answering = reply, None
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            waiter.finish(reply)

    def takes_answers(self, number: int, answers: Json) -> bool:
        """Whether this retry would reach the server, rather than be served from what is kept."""
        assert self._rounds is not None
        round_ = self._rounds.get(number)
        is_live = self.ending is None and round_.given is None
        return is_live and any(key in answers and key in self._rounds.questions for key in round_.keys)

    def retry(self, number: int, answers: Json, retry: Call, waiter: Waiter) -> None:
        """A fault that this raises leaves the call as it was."""
        assert self._rounds is not None and self.id is not None
        round_ = self._rounds.get(number)
        given = round_.digests(answers)
        if round_.reply is not None:
            waiter.finish(round_.reply)
        elif round_.given is not None:
            self._attend(waiter)
        elif isinstance(self.ending, Fault) and self.ending.reason == "expired":
            raise expired()
        elif self.ending is not None:  # the server gave up first
            round_.given, round_.reply = given, self.ending
            waiter.finish(self.ending)
            self._lot.keep(self.id, self._size)
        else:
            deliveries = self._rounds.deliveries(round_, answers)
            round_.given, self._answering = given, round_
            self.call.caller = retry.caller
            if retry.client != self._client:
                self._client = self.call.client = retry.client
            self._lot.unpark(self.id)
            self._set_timer(None)
            self._attend(waiter)
            self._is_busy = True
            spawn(self._deliver(round_, given, deliveries))

    async def _deliver(self, round_: Round, given: dict[str, str], deliveries: list[Delivery]) -> None:
        try:
            for delivery in deliveries:
                if self.ending is None:
                    await delivery.send()
                    round_.delivered[delivery.key] = given[delivery.key]
                    self._waits_at_url = self._waits_at_url or delivery.opens_url
        except NotDelivered as fault:
            if self.ending is None:
                round_.given = self._answering = None
                self._park()
                self._tell(fault)
        except Exception as error:
            self.interrupt("failed", as_fault(error))
        finally:
            self._is_busy = False
        self._plan_round()

    def interrupt(self, why: str, ending: Outcome | Fault) -> None:
        if self._task is not None and self._task.cancel():
            self.call.interruption = why
            self._end(ending)

    def _task_done(self, task: "asyncio.Future[Outcome]") -> None:
        self._running.discard(self)
        error = None if task.cancelled() else task.exception()
        if self._task is not None:  # else it was interrupted, and has ended already
            if task.cancelled():
                self._end(UnknownOutcome("the call was cancelled"))
            else:
                self._end(task.result() if error is None else as_fault(cast(Exception, error)))
        if self.id is not None and self._lot.calls.get(self.id) is self:
            self._shrink(self.id)

    def _shrink(self, call_id: str) -> None:
        """It is kept for repeated and late retries, and only its outcome counts against the limit."""
        assert self._rounds is not None
        if rounds := self._rounds.all_told():
            self._lot.calls[call_id] = ToldCall(rounds)
        else:
            self._params = self.call.params = {}
            self.call.retry = None

    def _end(self, ending: Outcome | Fault) -> None:
        self._task = None
        self._set_timer(None)
        if isinstance(ending, Fault):
            ending = ending.with_traceback(None)
        elif not ending.is_error:
            ending = Outcome(completed(self.call, self._bound(ending.body) if ending.needs_input else ending.body))
            if self.id is not None:  # kept as text, which is smaller and has a known size
                text = codec.dumps(ending.body)
                ending, self._size = Outcome(cast(Json, codec.LazyObject(text))), len(text)
        self.ending = ending
        if self.id is not None:
            until_retry = self._deadline - self._context.clock.now() if self.id in self._lot.parked else 0
            self._lot.unpark(self.id)
            self._lot.keep(self.id, self._size, until_retry)
        self._tell(ending)

    def _bound(self, result: Json) -> Json:
        """A modern server's own round. Its state is sealed where the server cannot tell callers apart."""
        state = result.get("requestState")
        # A state in the gateway's own format, from another gateway, would be taken for ours when it came back.
        if self.call.method not in mcp.ASKING or not (
            self.call.caller.hidden_from_server or (isinstance(state, str) and sealing.looks_sealed(state))
        ):
            return result
        patience = self.call.park_timeout or self._context.settings.timeouts.park
        return result | {"requestState": self._state(patience, server_state=state)}
