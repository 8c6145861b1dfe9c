"""Reviews among replicas. A case stays with the replica that runs its call, and the others relay requests about it."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields, is_dataclass

import msgspec

from gateway.cluster.membership import Membership
from gateway.cluster.records import Records
from gateway.cluster.relay import ReplicaRelay
from gateway.exchange.background import spawn
from gateway.exchange.call import LOCAL_CALLER, Caller
from gateway.exchange.faults import ClientFault, Fault, as_fault
from gateway.exchange.outcome import Decider, Outcome
from gateway.exchange.reply import Incoming, Reply, refuse
from gateway.reviews.status import CaseHolder, CaseStatus
from gateway.wire import codec
from gateway.wire.codec import Json

# Stands where a relayed request names its route. No route can have this name.
REVIEWS_ROUTE = "/reviews"
VERSION = 1


class SharedReviews:
    """The `OtherReplicas` of a gateway with a store, and the endpoint for what they relay."""

    def __init__(self, records: Records, membership: Membership, relay: ReplicaRelay) -> None:
        self._records = records
        self._membership = membership
        self._relay = relay
        self._own: CaseHolder | None = None

    def offer(self, own: CaseHolder) -> None:
        self._own = own

    def holder(self, replica: str) -> CaseHolder:
        return _RemoteHolder(replica, self._membership, self._relay)

    async def publish(self, call_key: str, case_id: str, seconds: float) -> None:
        with contextlib.suppress(Fault):  # the review itself does not need the store
            await self._records.write(f"review:{call_key}", {"case_id": case_id}, seconds)

    async def find(self, call_key: str) -> str | None:
        with contextlib.suppress(Fault):  # calls go on while the store is down
            record = await self._records.read(f"review:{call_key}")
            return None if record is None else str(record["case_id"])
        return None

    def handle(self, incoming: Incoming, reply: Reply) -> None:
        reply.on_hang_up = spawn(self._serve(incoming.message, incoming.caller, reply)).cancel

    async def _serve(self, request: Json, caller: Caller, reply: Reply) -> None:
        try:
            if self._own is None or request["version"] > VERSION:
                raise Fault("wrong_route", "The replica that holds this review is an older gateway. Try again.")
            if request["do"] == "wait":
                status = await self._own.wait(request["case_id"], caller, request["seconds"])
            elif request["do"] == "answer":
                answer = Outcome(request["body"], request["is_error"], Decider(**request["decided_by"]))
                status = await self._own.answer(request["case_id"], request["number"], answer)
            else:
                status = await self._own.look(request["case_id"])
            reply.finish(codec.dumps({"status": _as_json(status)}))
        except Exception as error:
            refuse(reply, None, as_fault(error))


class _RemoteHolder:
    def __init__(self, replica: str, membership: Membership, relay: ReplicaRelay) -> None:
        self._replica = replica
        self._membership = membership
        self._relay = relay

    async def look(self, case_id: str) -> CaseStatus | None:
        return await self._ask({"do": "look", "case_id": case_id})

    async def wait(self, case_id: str, caller: Caller, seconds: float) -> CaseStatus | None:
        return await self._ask({"do": "wait", "case_id": case_id, "seconds": seconds}, caller)

    async def answer(self, case_id: str, number: int, answer: Outcome) -> CaseStatus | None:
        given = {"body": answer.body, "is_error": answer.is_error, "decided_by": asdict(answer.decided_by)}
        return await self._ask({"do": "answer", "case_id": case_id, "number": number} | given)

    async def _ask(self, request: Json, caller: Caller = LOCAL_CALLER) -> CaseStatus | None:
        if await self._membership.status_of(self._replica) == "dead":
            return None
        reply = _OneReply()
        incoming = Incoming("POST", request | {"version": VERSION}, caller)
        await self._relay.forward(self._replica, REVIEWS_ROUTE, incoming, reply)
        response = codec.loads(reply.data)
        if (error := response.get("error")) is not None:
            kind = ClientFault if reply.status == 400 else Fault
            raise kind(error["data"].get("reason", "internal_error"), error["message"])
        return None if response["status"] is None else msgspec.convert(response["status"], CaseStatus)


class _OneReply:
    def __init__(self) -> None:
        self.on_hang_up: Callable[[], object] | None = None
        self.on_stream: Callable[[], object] | None = None
        self.data = b""
        self.status = 0

    def start_stream(self) -> None:
        """A holder sends no stream."""

    def send(self, data: bytes, event_id: str | None = None) -> None:
        """A holder sends no stream."""

    def finish(
        self,
        data: bytes | None,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        event_id: str | None = None,
    ) -> None:
        self.data, self.status = data or b"", status


def _as_json(value: object) -> object:
    """Unlike `asdict`, it copies no payload, so every digit of a number stays."""
    if not is_dataclass(value):
        return value
    return {member.name: _as_json(getattr(value, member.name)) for member in fields(value)}
