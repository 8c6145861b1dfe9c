"""Takes a modern client's retry to its call: here, on the replica that owns it, or by taking over from a dead one."""

from functools import partial

from gateway.cluster.relay import RelayBroke
from gateway.cluster.replicated_call import ReplicatedCall, call_key, outcome_key
from gateway.cluster.script import Script, question_digest
from gateway.cluster.services import Services
from gateway.cluster.store import StoreDown
from gateway.downstream.modern.envelope import open_envelope
from gateway.downstream.modern.rounds import Round
from gateway.downstream.modern.state import State, expired, open_state
from gateway.downstream.modern.told import ToldCall
from gateway.downstream.modern.waiter import Waiter
from gateway.exchange.call import Call
from gateway.exchange.faults import ClientFault, UnknownOutcome
from gateway.exchange.outcome import Outcome
from gateway.exchange.reply import Incoming, Reply
from gateway.wire.codec import Json
from gateway_rules import answer_problem

_MAX_ATTEMPTS = 5


class Retries:
    """Sending a retry again is always safe, because its round takes answers only once."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._context = services.route.context
        self._local = services.route.endpoint
        # This replica's takeovers, in case the store loses them while the first owner only seems dead.
        self._claims: dict[tuple[str, int], Json] = {}
        self._local.modern.start = partial(ReplicatedCall, services)
        services.membership.on_lapse.append(self._recover)

    async def dispatch(self, incoming: Incoming, reply: Reply) -> None:
        retry = open_envelope(self._context.route, incoming)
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

    async def _attempt(self, state: State, retry: Call, incoming: Incoming, reply: Reply) -> bool:
        services = self._services
        assert state.call is not None and state.replica is not None
        running = self._local.modern.lot.calls.get(state.call)
        if await self._is_ours(running, state.round):
            self._local.handle(incoming, reply)
            return True
        if not incoming.hops and await self._forward_if_alive(state.replica, incoming, reply):
            return True
        waiter = Waiter(reply, incoming.message["id"], retry)
        if (kept := await services.records.read(outcome_key(state.call, state.round))) is not None:
            await self._serve_kept(kept, state, retry, waiter)
            return True
        record = await services.records.read(call_key(state.call))
        owner = state.replica if record is None else record["owner"]
        # Its swap went through, but the retry that made it failed, hung up, or still waits for the store's reply.
        is_unused_claim = (
            record is not None
            and owner == services.replica
            and record.get("is_takeover", False)
            and (state.call, record["round"]) not in self._claims
        )
        if owner == services.replica and not is_unused_claim:
            self._local.handle(incoming, reply)
            return True
        if await self._forward_if_alive(owner, incoming, reply):
            return True
        self._check_expiry(state)
        if record is None or (record["spent"] and not is_unused_claim) or record["round"] != state.round:
            raise UnknownOutcome("the replica that held the call is gone, and no other can safely finish it")
        return await self._take_over(record, state, retry, waiter)

    def _check_expiry(self, state: State) -> None:
        if state.expires < self._context.clock.wall():
            raise expired()

    async def _is_ours(self, running: object, round_number: int) -> bool:
        if not isinstance(running, ReplicatedCall):
            return isinstance(running, ToldCall) and running.has_issued(round_number)
        if not running.has_issued(round_number):  # so another replica has taken the call over, and gone on
            running.leave()
            return False
        return running.exposed_round != round_number or await running.claim()

    async def _forward_if_alive(self, owner: str, incoming: Incoming, reply: Reply) -> bool:
        services = self._services
        if owner == services.replica or await services.membership.standing(owner) == "dead":
            return False
        await services.forward(owner, incoming, reply)
        return True

    async def _serve_kept(self, kept: Json, state: State, retry: Call, waiter: Waiter) -> None:
        Round(state.round, tuple(kept["keys"]), kept["given"]).digests(_answers_of(retry))
        if retry.caller.checked_upstream:
            await self._context.check_caller(retry)
        waiter.finish(Outcome(kept["body"], kept["is_error"]))

    async def _take_over(self, record: Json, state: State, retry: Call, waiter: Waiter) -> bool:
        """False if another retry was quicker. All that can refuse the retry comes before the claim."""
        services, answers, questions = self._services, _answers_of(retry), record["questions"]
        assert state.call is not None
        script = _script_for(record, state, answers)
        await self._context.check_caller(retry)  # which also shows that the server can be reached from here
        self._check_expiry(state)
        claim = {"owner": services.replica, "round": state.round, "spent": True}
        claimed, turn = record | claim | {"is_takeover": True}, (state.call, state.round)
        life = state.expires - self._context.clock.wall() + self._context.settings.timeouts.repeat
        found = await services.records.update(
            call_key(state.call), lambda now: claimed if now == record else None, life
        )
        if found != claimed or turn in self._claims:
            return False
        self._claims[turn] = claim
        self._context.clock.call_later(life, lambda: self._claims.pop(turn))
        services.metrics.takeovers.labels(self._context.route, "resume" if record["resume"] else "replay").inc()
        round_ = Round(state.round, tuple(questions))
        round_.given = round_.digests(answers)
        retry.retry, retry.relays_rounds, retry.resume_from = None, False, record["resume"]
        waits_at_url = not questions or any(asked["params"].get("mode") == "url" for asked in questions.values())
        ReplicatedCall(services, retry, waiter, script).inherit(
            state.call, round_, record["keys"], waits_at_url=waits_at_url
        )
        return True

    def _recover(self) -> None:
        records, life = self._services.records, self._context.settings.timeouts.park
        for (call_id, _), claim in self._claims.items():
            records.in_background(records.update(call_key(call_id), partial(_if_missing, claim), life))
        for running in self._exposed():
            records.in_background(running.leave_if_taken())

    def _exposed(self) -> list[ReplicatedCall]:
        calls = self._local.modern.lot.calls.values()
        return [call for call in calls if isinstance(call, ReplicatedCall) and call.exposed_round is not None]

    def hand_over(self) -> None:
        """At the end of a drain, what another replica can finish is left for it rather than cancelled."""
        for running in self._exposed():
            if running.id in self._local.modern.lot.parked:
                running.leave()


def _if_missing(value: Json, current: Json | None) -> Json | None:
    return value if current is None else None


def _answers_of(retry: Call) -> Json:
    answers = (retry.retry or {}).get("inputResponses", {})
    if not isinstance(answers, dict):
        raise ClientFault("malformed_answer", "inputResponses must be an object.")
    return answers


def _script_for(record: Json, state: State, answers: Json) -> Script:
    latest = []
    for key, asked in record["questions"].items():
        if key in answers and (problem := answer_problem(asked["method"], asked["params"], answers[key])) is not None:
            raise ClientFault("malformed_answer", f"The answer to {asked['method']} was refused: {problem}")
        latest.append([question_digest(asked["method"], asked["params"]), answers.get(key)])
    return Script(state.answers or [], latest, is_replay=record["resume"] is None)
