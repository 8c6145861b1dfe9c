"""Takes a legacy client's message to the replica that must serve it.

| Message                                    | Goes to                                                          |
|--------------------------------------------|------------------------------------------------------------------|
| an answer or stream of a movable call      | where waiting_streams.py finds that call, or takes it over       |
| another answer or stream, or task request  | the *issuer* of the id that it names, while that one lives       |
| a cancellation, DELETE                     | every *holder*: each replica that may be running a call          |
| a plain call toward a modern server        | this replica, which becomes a holder                             |
| all the rest                               | the *owner*; this replica replaces one that is draining or dead  |
"""

import asyncio
import contextlib
import time
from dataclasses import replace

from gateway.cluster.dispatch.endpoint import Services, is_request, serve_held
from gateway.cluster.dispatch.relay import RelayBroke
from gateway.cluster.dispatch.session_message import Kind, SessionMessage, could_be_session
from gateway.cluster.dispatch.session_records import ENDED, SessionRecords
from gateway.cluster.dispatch.tasks import KeptTasks
from gateway.cluster.dispatch.waiting_streams import WaitingStreams
from gateway.cluster.store.base import StoreDown
from gateway.core.exchange.faults import Fault, UnknownOutcome
from gateway.core.exchange.reply import Incoming, Reply
from gateway.core.wire import headers, jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.downstream.endpoint import is_modern
from gateway.proxy.listeners.outbox import Outbox
from gateway_rules import accepts_batches

_MAX_ATTEMPTS = 5


class SessionDispatcher:
    """Finds the replica for each message of a legacy client's session."""

    def __init__(self, services: Services, kept_tasks: KeptTasks) -> None:
        self.records = SessionRecords(services)
        self._waiting = WaitingStreams(services, self.records)
        self._kept_tasks = kept_tasks
        self._services = services
        self._local = services.route.endpoint
        self._open = self._local.legacy.sessions
        # Each session's messages that have not reached it yet.
        self._on_the_way: dict[str, set[SessionMessage]] = {}

    def recognises(self, incoming: Incoming) -> bool:
        if incoming.verb != "POST" or isinstance(incoming.message, list):
            return could_be_session(incoming.session_id)
        if jsonrpc.problem(incoming.message) is not None or is_modern(incoming):
            return False
        return _is_initialize(incoming) or could_be_session(incoming.session_id)

    async def _initialize(self, incoming: Incoming, reply: Reply) -> None:
        """The client's next request may land anywhere, so it hears of its session only when the store has."""
        held = await serve_held(self._local, incoming, reply)
        if (session := self._open.get((held.headers or {}).get(headers.SESSION, ""))) is not None:
            with contextlib.suppress(Fault):  # it is saved when the store is back
                await self.records.create(session)
        held.release()

    async def dispatch(self, incoming: Incoming, reply: Reply) -> None:
        if _is_initialize(incoming):
            await self._initialize(incoming, reply)
            return
        message = SessionMessage(incoming, self._services.route.context.sealer)
        (waiting := self._on_the_way.setdefault(message.session_id, set())).add(message)
        try:
            await self._route(message, reply)
        except (RelayBroke, StoreDown) as fault:
            # Clients open a stream that ended again, but soon give up on one that is refused.
            can_reopen = message.kind is Kind.CALL_STREAM and isinstance(fault, RelayBroke)
            if message.kind is not Kind.OWN_STREAM and not can_reopen:
                raise
            _end_without_response(reply)
        finally:
            waiting.remove(message)
            if not waiting:
                del self._on_the_way[message.session_id]

    async def _route(self, message: SessionMessage, reply: Reply) -> None:
        if message.kind in (Kind.CANCELLATION, Kind.DELETE) and message.incoming.hops:
            self._stop_here(message, reply)
            return
        if message.kind is Kind.ANSWER:
            await self._route_answer(message, reply)
            return
        if await self._try_waiting_call(message, reply) or await self._try_issuer(message, reply):
            return
        message.drop_last_event()
        record = await self.records.find(message.session_id, message.incoming.caller)
        if message.kind in (Kind.CANCELLATION, Kind.DELETE):
            await self._tell_holders(message, record)
            reply.finish(None, 200 if message.kind is Kind.DELETE else 202)
        elif message.kind is Kind.INITIALIZED:
            reply.finish(None, 202)
        else:
            if message.kind is Kind.BATCH and not message.incoming.hops:
                await self._route_members(message.incoming, record)
            for _ in range(_MAX_ATTEMPTS):
                if await self._try_to_serve(message, record, reply):
                    return
                record = await self.records.find(message.session_id, message.incoming.caller)
            raise StoreDown

    async def _try_waiting_call(self, message: SessionMessage, reply: Reply) -> bool:
        """A killed replica looks alive until its lease ends, and clients resume a stream only a few times."""
        try:
            return await self._waiting.try_to_serve(message, reply)
        except RelayBroke as broke:
            if not broke.unread:
                raise
        return await self._waiting.try_to_serve(message, reply)

    async def _route_answer(self, message: SessionMessage, reply: Reply) -> None:
        """A client does not send an answer again, so this waits a while for an issuer that may only be frozen."""
        services = self._services
        give_up_at = time.monotonic() + 2 * services.membership.lease
        while True:
            with contextlib.suppress(RelayBroke):  # relaying it again is safe, because a question takes one answer
                if await self._waiting.try_to_serve(message, reply) or await self._try_issuer(message, reply):
                    return
            await self.records.find(message.session_id, message.incoming.caller)
            has_tried_issuer = message.issuer in (None, services.replica) or message.incoming.hops
            if has_tried_issuer and not message.stream:  # its question is not open, and cannot have moved
                reply.finish(None, 202)
                return
            if time.monotonic() > give_up_at:
                fault = UnknownOutcome("the replica that asked the question is gone, and did not confirm the answer")
                fault.status = 502  # an answer has no response, so only the status tells its client
                raise fault
            await asyncio.sleep(services.membership.lease / 20)

    async def _try_issuer(self, message: SessionMessage, reply: Reply) -> bool:
        issuer, is_own_stream = message.issuer, message.kind is Kind.OWN_STREAM
        if issuer == self._services.replica:
            if (session := self._open.get(message.session_id)) is None:
                return False
            is_current = self.records.is_owner(message.session_id) and message.last_event.startswith(session.id_prefix)
            if is_own_stream and not is_current:
                return False
            self._local.handle(message.incoming, reply)
            return True
        if issuer is None or message.incoming.hops:  # the replica that relayed it has tried the issuer
            return False
        status = await self._services.membership.status_of(issuer)
        if status == "dead" or (status == "draining" and is_own_stream):
            return False
        return await self._forward(issuer, message, reply)

    async def _forward(self, replica: str, message: SessionMessage, reply: Reply) -> bool:
        """Returns False if that replica provably never saw it."""
        if message.is_cancelled:
            _end_without_response(reply)
            return True
        try:
            await self._services.forward(replica, message.incoming, reply, is_stream=message.kind is Kind.OWN_STREAM)
        except RelayBroke as broke:
            if not broke.unread:
                raise
            return False
        return True

    async def _try_to_serve(self, message: SessionMessage, record: Json, reply: Reply) -> bool:
        """Returns False if `record` turned out to be out of date."""
        membership, here = self._services.membership, self._services.replica
        needs_owner = message.needs_owner or record["server_era"] != "modern"
        takes_over = needs_owner and record["owner"] != here
        if takes_over:
            status = await membership.status_of(record["owner"])
            if status == "alive" or (status == "draining" and membership.is_draining):
                return await self._forward(record["owner"], message, reply)
        if takes_over or here not in record["holders"]:
            joined = await self.records.join(message.session_id, record, as_owner=takes_over)
            if joined is None or joined == ENDED or (needs_owner and joined["owner"] != here):
                return False
            record = joined
        await self.records.open_here(message.session_id, record, message.incoming)
        await self._serve_here(message, reply)
        return True

    async def _serve_here(self, message: SessionMessage, reply: Reply) -> None:
        if message.is_cancelled:
            _end_without_response(reply)
        elif message.kind is Kind.TASK and message.issuer not in (None, self._services.replica):
            await self._kept_tasks.serve_legacy(message.incoming, reply)
        elif message.kind in (Kind.SETTING, Kind.BATCH):
            held = await serve_held(self._local, message.incoming, reply)
            with contextlib.suppress(Fault):  # it is saved when the store is back
                await self.records.save(message.session_id)
            held.release()
        else:
            self._local.handle(message.incoming, reply)
            if self.records.has_unsaved_changes(message.session_id):
                self._services.records.in_background(self.records.save(message.session_id))

    async def _route_members(self, batch: Incoming, record: Json) -> None:
        """A batch runs on the session's owner, but its answers and cancellations may be for another replica."""
        route = self._services.route
        is_too_long = len(batch.message) > route.settings.limits.max_batch
        if is_too_long or not accepts_batches(record["handshake"]["protocolVersion"]):
            return  # the owner refuses it whole
        for item in batch.message:
            if jsonrpc.problem(item) is None:
                member = SessionMessage(replace(batch, message=item), route.context.sealer)
                if member.kind is Kind.ANSWER:
                    await self._route_answer(member, Outbox(0))
                elif member.kind is Kind.CANCELLATION:
                    await self._tell_holders(member, record)

    async def _tell_holders(self, message: SessionMessage, record: Json) -> None:
        services = self._services

        async def tell(holder: str) -> None:
            with contextlib.suppress(RelayBroke):
                await services.forward_if_alive(holder, message.incoming, Outbox(0))

        self._stop_here(message, Outbox(0))
        if message.kind is Kind.DELETE:
            await self.records.end(message.session_id)
        elif record["server_era"] == "modern":
            with contextlib.suppress(StoreDown):
                await self.records.note_cancellation(message.session_id, message.params.get("requestId"))
        await asyncio.gather(*(tell(holder) for holder in {*record["holders"], record["owner"]}))

    def _stop_here(self, message: SessionMessage, reply: Reply) -> None:
        """For a cancellation or DELETE whose caller was admitted. A cancellation may overtake its request."""
        for other in self._on_the_way.get(message.session_id, ()):
            if message.cancels(other):
                other.is_cancelled = True
        if message.session_id in self._open:
            self._local.handle(message.incoming, reply)
        else:
            reply.finish(None, 202)


def _is_initialize(incoming: Incoming) -> bool:
    return is_request(incoming.message) and incoming.message["method"] == mcp.INITIALIZE


def _end_without_response(reply: Reply) -> None:
    reply.start_stream()
    reply.finish(None)
