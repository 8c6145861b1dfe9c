"""Takes a modern client's retry to its call: here, on the replica that owns it, or by taking over from a dead one."""

from functools import partial

from gateway.cluster.dispatch.endpoint import Services, modern_method
from gateway.cluster.dispatch.relay import RelayBroke
from gateway.cluster.store.base import StoreDown
from gateway.cluster.takeover.shared_call import EarlierAnswers, SharedCall, call_key, outcome_key, question_digest
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import ClientFault, UnknownOutcome
from gateway.core.exchange.handover import Inherited, review_place
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import ReviewLink
from gateway.core.exchange.reply import Incoming, Reply
from gateway.core.wire import jsonrpc, mcp, sealing
from gateway.core.wire.codec import Json
from gateway.proxy.downstream.modern.call import CallState, ModernCall
from gateway.proxy.downstream.modern.envelope import OpenRequest, open_envelope
from gateway.proxy.downstream.modern.parked_calls import CallRounds, RequestState, Round, answers_of, open_state
from gateway_rules import answer_problem

_MAX_ATTEMPTS = 5


class RetryDispatcher:
    """Finds the owner of a retry's call. Relaying it again is safe, because a round takes answers only once."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._context = services.route.context
        self._local = services.route.endpoint
        self._calls = self._local.modern.calls
        services.on_reconnect.append(self._recover)

    def recognises(self, incoming: Incoming) -> bool:
        state = jsonrpc.object_at(incoming.message, "params").get("requestState")
        return isinstance(state, str) and sealing.looks_sealed(state) and modern_method(incoming) in mcp.ASKING

    async def dispatch(self, incoming: Incoming, reply: Reply) -> None:
        retry = open_envelope(self._context.route, incoming)
        with self._context.admitting(retry):
            await self._take_to_its_call(retry, incoming, reply)

    async def _take_to_its_call(self, retry: Call, incoming: Incoming, reply: Reply) -> None:
        state = open_state(self._context.sealer, incoming.message["params"]["requestState"])
        state.check(retry)
        if state.call is None:
            self._local.handle(incoming, reply)
            return
        for _ in range(_MAX_ATTEMPTS):
            try:
                if await self._attempt(state, retry, incoming, reply):
                    return
            except RelayBroke:
                if not self._services.records.store.is_up:
                    raise StoreDown from None
        raise RelayBroke(unread=False)

    async def _attempt(self, state: RequestState, retry: Call, incoming: Incoming, reply: Reply) -> bool:
        """Returns False if the call changed hands meanwhile, and must be looked for again."""
        services = self._services
        assert state.call is not None and state.replica is not None
        if await self._is_ours(state):
            self._local.handle(incoming, reply)
            return True
        if not incoming.hops and await services.forward_if_alive(state.replica, incoming, reply):
            return True
        request = OpenRequest(reply, incoming.message["id"], retry)
        if (kept := await services.records.read(outcome_key(state.call, state.round))) is not None:
            await self._serve_kept(kept, state, retry, request)
            return True
        if state.review is not None:
            state.check_expiry(self._context.clock)
            await services.takeover.refuse_if_left(review_place(state.review["case_id"]))
            self._return_to_review(state.review, retry, request)
            return True
        record = await services.records.read(call_key(state.call))
        owner = state.replica if record is None else record["owner"]
        is_unused_claim = record is not None and services.claims.is_unused(call_key(state.call), record)
        if owner == services.replica and not is_unused_claim:
            self._local.handle(incoming, reply)
            return True
        if await services.forward_if_alive(owner, incoming, reply):
            return True
        state.check_expiry(self._context.clock)
        if record is None or (record["spent"] and not is_unused_claim) or record["round"] != state.round:
            raise UnknownOutcome("the replica that held the call is gone, and no other can safely finish it")
        return await self._take_over(record, state, retry, request)

    async def _is_ours(self, state: RequestState) -> bool:
        if (call := self._calls.find(state.call)) is None:
            return False
        if not isinstance(call, ModernCall):
            return call.has_issued(state.round)
        shared = _shared(call)
        if not call.has_issued(state.round):  # so another replica has taken the call over, and gone on
            shared.leave()
            call.let_go()
            return False
        return shared.open_round is None or shared.open_round.number != state.round or await shared.claim()

    async def _serve_kept(self, kept: Json, state: RequestState, retry: Call, request: OpenRequest) -> None:
        Round(state.round, tuple(kept["keys"]), kept["given"]).digests(answers_of(retry))
        if retry.caller.checked_upstream:
            await self._context.check_caller(retry)
        request.finish(Outcome(kept["body"], kept["is_error"]))

    def _return_to_review(self, review: Json, retry: Call, request: OpenRequest) -> None:
        """The retry only waits for the review, which moves by itself, so there is nothing to claim."""
        retry.review_link = link = ReviewLink(review["case_id"], review["number"])
        if isinstance(answer := answers_of(retry).get(review["key"]), dict):
            link.answer = Outcome(answer)
        link.is_open = review["key"] is not None and link.answer is None
        retry.stop_relaying_rounds()
        rounds = CallRounds()
        rounds.waits_at_url = True
        self._local.modern.start(retry, request, self._context.handler, rounds)

    async def _take_over(self, record: Json, state: RequestState, retry: Call, request: OpenRequest) -> bool:
        """Returns False if another retry was quicker. Every check that can refuse the retry comes before the claim."""
        services, answers, questions = self._services, answers_of(retry), record["questions"]
        assert state.call is not None
        earlier = _earlier_answers(record, state, answers)
        await self._context.check_caller(retry)  # which also shows that the server can be reached from here
        state.check_expiry(self._context.clock)
        ttl = state.expires - self._context.clock.wall() + self._context.settings.timeouts.repeat
        if not await services.claims.take_over(call_key(state.call), record, ttl):
            return False
        services.metrics.takeovers.labels(self._context.route, "resume" if record["resume"] else "replay").inc()
        round_ = Round(state.round, tuple(questions))
        round_.given = round_.digests(answers)
        rounds = CallRounds(state.call)
        waits_at_url = not questions or any(asked["params"].get("mode") == "url" for asked in questions.values())
        rounds.inherit(round_, record["keys"], waits_at_url=waits_at_url)
        retry.stop_relaying_rounds()
        retry.placement.server = state.server
        retry.inherited = Inherited(request=record["resume"], answers=earlier.answers)
        self._local.modern.start(retry, request, partial(earlier.run, self._context.handler), rounds)
        return True

    def _recover(self) -> None:
        for call in self._open_to_takeover():
            self._services.records.in_background(_shared(call).leave_if_taken())

    def _open_to_takeover(self) -> list[ModernCall]:
        calls = self._calls.by_state_id.values()
        return [call for call in calls if isinstance(call, ModernCall) and call.sharing.can_be_taken_over]

    def hand_over(self) -> None:
        """At the end of a drain, what another replica can finish is left for it rather than cancelled."""
        for call in self._open_to_takeover():
            if call.state is CallState.PARKED:
                _shared(call).leave()


def _shared(call: ModernCall) -> SharedCall:
    assert isinstance(call.sharing, SharedCall)
    return call.sharing


def _earlier_answers(record: Json, state: RequestState, answers: Json) -> EarlierAnswers:
    latest = []
    for key, asked in record["questions"].items():
        if key in answers and (problem := answer_problem(asked["method"], asked["params"], answers[key])) is not None:
            raise ClientFault("malformed_answer", f"The answer to {asked['method']} was refused: {problem}")
        latest.append([question_digest(asked["method"], asked["params"]), answers.get(key)])
    return EarlierAnswers(state.answers or [], latest, is_replay=record["resume"] is None)
