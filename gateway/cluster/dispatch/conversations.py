"""Takes a modern client's call to the replica that holds its conversation's upstream session.

A handle names its replica. Under `sessions.state: kept` the store does: `conversation:ROUTE:KEY` has the `owner`,
whether the conversation `has_state`, and how many `losses` it has had because an owner stopped.
"""

import contextlib
from functools import partial

from gateway.cluster.dispatch.endpoint import Services, modern_method
from gateway.cluster.dispatch.relay import RelayBroke
from gateway.cluster.store import failover
from gateway.cluster.store.base import StoreDown
from gateway.cluster.store.membership import Membership
from gateway.config.sessions import SessionSettings
from gateway.core.bounded import drop_oldest
from gateway.core.exchange.reply import Incoming, Reply
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.stages.conversations.handles import replica_of_handle
from gateway.proxy.stages.conversations.signs import conversation_of_request

# A record outlives its session by this much, so that a client which comes back is told of the loss.
_REMEMBER_SECONDS = 86_400.0
_MAX_OWNED = 100_000
_MAX_ATTEMPTS = 3


async def has_stopped(membership: Membership, settings: SessionSettings, replica: str) -> bool:
    """For a cookie's replica. Under `kept` the conversation's record knows better. No call fails for this."""
    with contextlib.suppress(StoreDown):
        return settings.state != "kept" and await membership.status_of(replica) != "alive"
    return False


class HandleDispatcher:
    """If a handle's replica is gone, this one answers that the session has ended."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._settings = services.route.settings.sessions

    def recognises(self, incoming: Incoming) -> bool:
        return self._settings.state == "handles" and self._holder(incoming) not in (None, self._services.replica)

    def _holder(self, incoming: Incoming) -> str | None:
        arguments = jsonrpc.object_at(jsonrpc.object_at(incoming.message, "params"), "arguments")
        is_tool_call = modern_method(incoming) == mcp.CALL_TOOL
        return replica_of_handle(arguments.get(self._settings.handle_argument)) if is_tool_call else None

    async def dispatch(self, incoming: Incoming, reply: Reply) -> None:
        services, holder = self._services, self._holder(incoming)
        assert holder is not None
        try:
            if await services.membership.status_of(holder) == "alive":
                await services.forward(holder, incoming, reply)
                return
        except RelayBroke as broke:
            if not broke.unread:
                raise
        services.route.endpoint.handle(incoming, reply)


class ConversationDispatcher:
    """The replica that gets a conversation's first call owns it, until that replica drains or dies."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._route = services.route
        self._life = services.route.settings.sessions.conversation_timeout + _REMEMBER_SECONDS
        # The records of this replica's conversations, the least recently used first.
        self._owned: dict[str, Json] = {}
        services.on_reconnect.append(self._write_again)

    def recognises(self, incoming: Incoming) -> bool:
        if self._route.settings.sessions.state != "kept" or modern_method(incoming) in (None, *mcp.TASK_METHODS):
            return False
        return self._route.known_era("modern") != "modern" and self._key_of(incoming) is not None

    def _key_of(self, incoming: Incoming) -> str | None:
        meta = jsonrpc.object_at(jsonrpc.object_at(incoming.message, "params"), "_meta")
        conversation = conversation_of_request(incoming.caller, jsonrpc.object_at(meta, mcp.META_CAPABILITIES))
        return None if conversation is None else conversation.key

    def _record_key(self, key: str) -> str:
        return f"conversation:{self._route.name}:{key}"

    async def dispatch(self, incoming: Incoming, reply: Reply) -> None:
        services, key, method = self._services, self._key_of(incoming), incoming.message["method"]
        assert key is not None
        for attempts_left in reversed(range(_MAX_ATTEMPTS)):
            owner = services.replica
            if method in mcp.HARMLESS and method != mcp.LISTEN:
                with contextlib.suppress(StoreDown):
                    owner = await self._living_owner(key) or owner
            else:
                owner = await self._claim_unless_owned(key, acts=method != mcp.LISTEN)
            if owner == services.replica:
                self._route.endpoint.handle(incoming, reply)
                return
            try:
                await services.forward(owner, incoming, reply, is_stream=method == mcp.LISTEN)
                return
            except RelayBroke as broke:
                if not broke.unread or not attempts_left:
                    raise

    async def _living_owner(self, key: str) -> str | None:
        record = await self._services.records.read(self._record_key(key))
        is_alive = record is not None and await self._services.membership.status_of(record["owner"]) == "alive"
        return record["owner"] if record is not None and is_alive else None

    async def _claim_unless_owned(self, key: str, *, acts: bool) -> str:
        services, record_key = self._services, self._record_key(key)
        seen = await services.records.read(record_key, self._life)
        if seen is None and await services.membership.wait_for_rewrites():
            seen = await services.records.read(record_key, self._life)
        if seen is not None and await services.membership.status_of(seen["owner"]) == "alive":
            wanted = seen | {"has_state": seen["has_state"] or acts}
        elif services.membership.is_draining:
            return services.replica  # which refuses the call, and the client goes to another
        else:
            losses = 0 if seen is None else seen["losses"] + seen["has_state"]
            wanted = {"owner": services.replica, "has_state": acts, "losses": losses}
        record = wanted
        if wanted != seen:
            record = await services.records.update(record_key, partial(_if_still, seen, wanted), self._life) or wanted
        if record["owner"] == services.replica:
            if record != self._owned.get(key):
                await failover.require_everywhere(services.records, record_key, record)
            self._note_owned(key, record)
        return str(record["owner"])

    def _note_owned(self, key: str, record: Json) -> None:
        known = self._owned.pop(key, None)
        if record["losses"] > (0 if known is None else known["losses"]):
            self._route.report_lost_state(key)
        self._owned[key] = record
        drop_oldest(self._owned, keep=_MAX_OWNED)

    def _write_again(self) -> None:
        """The store may have come back empty."""
        records = self._services.records
        for key, record in reversed(self._owned.items()):
            records.in_background(records.update(self._record_key(key), partial(_if_still, None, record), self._life))


def _if_still(seen: Json | None, wanted: Json, current: Json | None) -> Json | None:
    return wanted if current in (seen, None) else None
