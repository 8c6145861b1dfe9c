"""Takes a legacy client's answer or resumed stream to a call that may have moved, or takes the call over."""

import asyncio
from collections.abc import Callable
from functools import partial

from gateway.auth import scopes
from gateway.cluster.dispatch.endpoint import Services, serve_held
from gateway.cluster.dispatch.relay import RelayBroke
from gateway.cluster.dispatch.session_message import Kind, SessionMessage
from gateway.cluster.dispatch.session_records import ENDED, SessionRecords, was_cancelled
from gateway.cluster.store.base import StoreDown
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import UnknownOutcome
from gateway.core.exchange.handover import stream_place
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.reply import Reply
from gateway.core.wire.codec import Json
from gateway.proxy.downstream.legacy.downstream import unknown_session


class WaitingStreams:
    """The part of `SessionDispatcher` for calls toward a modern server, which can outlive their replica."""

    def __init__(self, services: Services, records: SessionRecords) -> None:
        self._services = services
        self._records = records
        self._local = services.route.endpoint

    async def try_to_serve(self, message: SessionMessage, reply: Reply) -> bool:
        """Returns False if no living replica is known to have the call. It may raise `RelayBroke`."""
        if not message.stream:
            return False
        try:
            return await self._serve(message, stream_place(message.session_id, message.stream), reply)
        except RelayBroke:
            raise
        except UnknownOutcome as fault:
            fault.status = 502  # neither message has a response, so only the status tells its client
            raise

    async def _serve(self, message: SessionMessage, place: str, reply: Reply) -> bool:
        services = self._services
        try:
            revive, is_here = partial(self._revive, message), partial(self._is_here, message)
            owner = await services.takeover.find(place, revive)
            if owner is None or (owner == services.replica and not is_here()):
                owner = await services.takeover.find_review_stream(place, revive, is_here) or owner
        except StoreDown:
            if not self._is_here(message):
                raise
            owner = services.replica
        if owner not in (None, services.replica):
            await services.forward(owner, message.incoming, reply)
        elif not self._is_here(message):
            if message.kind is Kind.ANSWER and place in services.takeover.own.let_go:
                raise UnknownOutcome("the call had moved to a replica that is gone, so the answer was not delivered")
            return False
        elif message.kind is Kind.ANSWER:
            return await self._answer_here(place, message, reply) or await self._serve(message, place, reply)
        else:
            self._local.handle(message.incoming, reply)
        return True

    def _is_here(self, message: SessionMessage) -> bool:
        session = self._local.legacy.sessions.get(message.session_id)
        return session is not None and session.has_stream(message.stream)

    async def _answer_here(self, place: str, message: SessionMessage, reply: Reply) -> bool:
        """Returns False if the call has left meanwhile, so that the answer must follow it."""
        takeover = self._services.takeover
        waiting = takeover.own.by_place.get(place)
        async with takeover.answering(place):
            held = await serve_held(self._local, message.incoming, reply)
        if waiting is not None and waiting.has_left:
            return False
        held.release()
        return True

    async def _revive(
        self, message: SessionMessage, described: Json
    ) -> tuple[Call, Callable[[], "asyncio.Future[Outcome]"]]:
        session_id, incoming = message.session_id, message.incoming
        record: Json | None = await self._records.find(session_id, incoming.caller)
        scopes.require(incoming.caller, described["needed_scopes"])
        if record is not None and self._services.replica not in record["holders"]:
            record = await self._records.join(session_id, record, as_owner=False)
        if record is None or record == ENDED:
            raise unknown_session()
        if was_cancelled(record, described["id"]):
            raise UnknownOutcome("the client cancelled the call, and the replica that held it is gone")
        await self._records.open_here(session_id, record, incoming)
        session = self._local.legacy.sessions.get(session_id)
        if session is None or session.admit(incoming.caller) is None:
            raise unknown_session()
        call = session.call(described["method"], described["params"])
        call.id = described["call_id"]
        return call, partial(session.carry_on, call, described)
