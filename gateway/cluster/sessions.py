"""Takes a legacy client's message to the replica that must serve it."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

from multidict import CIMultiDict

from gateway.cluster.kept_tasks import KeptTasks
from gateway.cluster.relay import RelayBroke
from gateway.cluster.services import Services
from gateway.cluster.session_records import ENDED, SessionRecords, admits
from gateway.cluster.store import StoreDown
from gateway.downstream.legacy.downstream import unknown_session
from gateway.downstream.legacy.streams import OWN_STREAM
from gateway.exchange.background import spawn
from gateway.exchange.faults import Fault
from gateway.exchange.reply import Incoming, Reply
from gateway.exchange.task_ids import replica_of_task
from gateway.listeners.outbox import Outbox
from gateway.wire import headers, jsonrpc, mcp
from gateway.wire.codec import Json

_REMEMBERED = frozenset({mcp.SET_LEVEL, mcp.SUBSCRIBE, mcp.UNSUBSCRIBE})
_MAX_ATTEMPTS = 5


class Sessions:
    def __init__(self, services: Services, kept_tasks: KeptTasks) -> None:
        self._kept_tasks = kept_tasks
        self._services = services
        self._local = services.route.endpoint
        self._records = SessionRecords(services)
        numbers = itertools.count(1)
        services.route.context.new_id_prefix = lambda: f"{services.replica}.{next(numbers)}."
        services.membership.on_lapse.append(lambda: self._records.refresh(only_active=False))
        self._refreshing = spawn(self._keep_fresh())

    async def _keep_fresh(self) -> None:
        while True:
            await self._services.route.context.clock.sleep(self._records.life / 3)
            self._records.refresh(only_active=True)

    def close(self) -> None:
        self._refreshing.cancel()

    async def initialize(self, incoming: Incoming, reply: Reply) -> None:
        held = await self._serve_holding_finish(incoming, reply)
        session_id = (held.headers or {}).get(headers.SESSION, "")
        if (session := self._local.legacy.sessions.get(session_id)) is not None:
            self._records.register(session, self._records.describe(session) | {"holders": [self._services.replica]})
            with contextlib.suppress(Fault):  # it is saved when the store is back
                await self._records.save(session_id)
        held.release()

    async def _serve_holding_finish(self, incoming: Incoming, reply: Reply) -> "_HeldReply":
        """The client's next request may land anywhere, so it hears of a change only when the store has."""
        held = _HeldReply(reply)
        self._local.handle(incoming, held)
        try:
            await held.finished
        except asyncio.CancelledError:
            if held.on_hang_up is not None:
                held.on_hang_up()
            raise
        return held

    async def dispatch(self, incoming: Incoming, reply: Reply) -> None:
        message, session_id = incoming.message, incoming.session_id
        assert session_id is not None
        if isinstance(message, list):
            await asyncio.gather(*(self._route_member(replace(incoming, message=item)) for item in message[:100]))
        if (holder := self._named_holder(incoming)) is not None:
            if await self._try_holder(holder, incoming, reply):
                return
            incoming = _without_own_stream_resumption(incoming)
        if incoming.hops and (incoming.verb == "DELETE" or _method_of(message) == mcp.CANCELLED):
            self._local.handle(incoming, reply)
            return
        for _ in range(_MAX_ATTEMPTS):
            try:
                if await self._attempt(session_id, incoming, reply):
                    return
            except RelayBroke as broke:
                if incoming.verb == "GET" and not broke.unread:
                    reply.start_stream()
                    reply.finish(None)  # the client opens it again
                    return
                if not broke.unread:
                    raise
        raise StoreDown

    async def _route_member(self, incoming: Incoming) -> None:
        """A batch runs on the session's owner, but its answers and cancellations may be for another replica."""
        is_for_a_call = _is_answer(incoming.message) or _method_of(incoming.message) == mcp.CANCELLED
        if is_for_a_call and not incoming.hops and jsonrpc.problem(incoming.message) is None:
            await self.dispatch(incoming, Outbox(0))

    def _named_holder(self, incoming: Incoming) -> str | None:
        """The replica that minted the id of the question, event or task that the message refers to."""
        message = incoming.message
        if _method_of(message) in mcp.TASK_METHODS:
            task_id = jsonrpc.object_at(message, "params").get("taskId")
            return replica_of_task(self._services.route.context.sealer, task_id)
        minted = message.get("id") if _is_answer(message) else None
        if incoming.verb == "GET" and incoming.headers is not None:
            minted = incoming.headers.get(headers.LAST_EVENT)
        return minted.partition(".")[0][:64] if isinstance(minted, str) and "." in minted else None

    async def _try_holder(self, holder: str, incoming: Incoming, reply: Reply) -> bool:
        services = self._services
        if _without_own_stream_resumption(incoming) is not incoming:  # that stream belongs to whoever is the owner now
            session = self._local.legacy.sessions.get(incoming.session_id or "")
            assert incoming.headers is not None
            if holder == services.replica:
                is_current = session is not None and incoming.headers[headers.LAST_EVENT].startswith(session.id_prefix)
                if not is_current or not self._records.is_owner(incoming.session_id or ""):
                    return False
            elif await services.membership.standing(holder) != "alive":
                return False
        if holder == services.replica:
            if incoming.session_id not in self._local.legacy.sessions:
                return False
            self._local.handle(incoming, reply)
            return True
        if await services.membership.standing(holder) == "dead":
            return False
        try:
            await services.forward(
                holder, incoming, reply, is_stream=_without_own_stream_resumption(incoming) is not incoming
            )
        except RelayBroke as broke:
            if not broke.unread:
                raise
            return False
        return True

    async def _attempt(self, session_id: str, incoming: Incoming, reply: Reply) -> bool:
        services, records, message = self._services, self._records, incoming.message
        try:
            record = await records.read(session_id)
        except StoreDown:
            if (record := records.known.get(session_id)) is None:
                raise
        if record is None or record == ENDED or not admits(record, incoming.caller):
            raise unknown_session()
        if incoming.verb == "DELETE" or _method_of(message) == mcp.CANCELLED:
            await self._tell_all_holders(session_id, record, incoming, reply)
            return True
        if _is_answer(message) or _method_of(message) == mcp.INITIALIZED:  # no question here has that id
            reply.finish(None, 202)
            return True
        needs_owner = record["server_era"] != "modern" or _needs_owner(incoming)
        if needs_owner and record["owner"] != services.replica:
            standing = await services.membership.standing(record["owner"])
            if standing == "alive" or (standing == "draining" and services.membership.is_draining):
                await services.forward(record["owner"], incoming, reply, is_stream=incoming.verb == "GET")
                return True
        if services.replica not in record["holders"] or (needs_owner and record["owner"] != services.replica):
            record = await records.join(session_id, record, as_owner=needs_owner)
            if record is None or record == ENDED or (needs_owner and record["owner"] != services.replica):
                return False
        await records.open_here(session_id, record, incoming)
        await self._serve_here(session_id, incoming, reply)
        return True

    async def _serve_here(self, session_id: str, incoming: Incoming, reply: Reply) -> None:
        records, session = self._records, self._local.legacy.sessions.get(session_id)
        is_about_task = _method_of(incoming.message) in mcp.TASK_METHODS and "id" in incoming.message
        if is_about_task and self._named_holder(incoming) not in (None, self._services.replica):
            await self._kept_tasks.serve_legacy(incoming, reply)
            return
        if isinstance(incoming.message, list) or _method_of(incoming.message) in _REMEMBERED:
            held = await self._serve_holding_finish(incoming, reply)
            with contextlib.suppress(Fault):
                await records.save(session_id)
            held.release()
            return
        self._local.handle(incoming, reply)
        if (
            session
            and records.is_owner(session_id)
            and not records.describe(session).items() <= records.known[session_id].items()
        ):
            self._services.records.in_background(records.save(session_id))

    async def _tell_all_holders(self, session_id: str, record: Json, incoming: Incoming, reply: Reply) -> None:
        services = self._services

        async def tell(holder: str) -> None:
            with contextlib.suppress(RelayBroke):
                if await services.membership.standing(holder) != "dead":
                    await services.forward(holder, incoming, Outbox(0))

        if session_id in self._local.legacy.sessions:
            self._local.handle(incoming, Outbox(0))
        if incoming.verb == "DELETE":
            await services.records.write(self._records.key(session_id), ENDED, self._records.life)
        await asyncio.gather(*(tell(holder) for holder in record["holders"] if holder != services.replica))
        reply.finish(None, 200 if incoming.verb == "DELETE" else 202)


def _method_of(message: object) -> str | None:
    method = message.get("method") if isinstance(message, dict) else None
    return method if isinstance(method, str) else None


def _is_answer(message: object) -> bool:
    return isinstance(message, dict) and "method" not in message


def _needs_owner(incoming: Incoming) -> bool:
    """Toward a modern server, only what the session remembers lives on its owner."""
    message = incoming.message
    if not isinstance(message, dict):
        return True
    return _method_of(message) in _REMEMBERED | mcp.TASK_METHODS or "task" in jsonrpc.object_at(message, "params")


def _without_own_stream_resumption(incoming: Incoming) -> Incoming:
    """The session's own stream can start afresh on another replica. A call's stream cannot."""
    event_id = incoming.headers.get(headers.LAST_EVENT, "") if incoming.headers and incoming.verb == "GET" else ""
    if incoming.headers is None or not event_id.rpartition(".")[2].startswith(f"{OWN_STREAM}-"):
        return incoming
    rest = CIMultiDict(incoming.headers)
    del rest[headers.LAST_EVENT]
    return replace(incoming, headers=rest)


class _HeldReply:
    def __init__(self, reply: Reply) -> None:
        self.on_hang_up: Callable[[], object] | None = None
        self.on_stream: Callable[[], object] | None = None
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.headers: Mapping[str, str] | None = None
        self.release: Callable[[], None] = lambda: None
        self.start_stream = reply.start_stream
        self.send = reply.send
        self._reply = reply

    def finish(
        self,
        data: bytes | None,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        event_id: str | None = None,
    ) -> None:
        if not self.finished.done():
            self.headers, self.release = headers, lambda: self._reply.finish(data, status, headers, event_id)
            self.finished.set_result(None)
