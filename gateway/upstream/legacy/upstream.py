"""Finds each call a session on a legacy server."""

from collections.abc import Awaitable, Hashable
from fnmatch import fnmatchcase

from gateway.exchange.call import Call
from gateway.exchange.faults import NotDelivered
from gateway.exchange.ports import Connection
from gateway.exchange.question import Channel
from gateway.upstream.legacy.adoption import adopt
from gateway.upstream.legacy.handshake import Dialer
from gateway.upstream.legacy.lease import Lease
from gateway.upstream.legacy.session import Session
from gateway.upstream.legacy.watch import Watch, Watchers
from gateway.upstream.pool import Use
from gateway.upstream.target import Target, declared_capabilities
from gateway.wire import codec, mcp
from gateway_rules import LATEST_LEGACY


class LegacyUpstream:
    def __init__(self, target: Target) -> None:
        self.dialer = Dialer(target)
        self._target = target
        self._watchers = Watchers()

    async def connect(self, call: Call, channel: Channel) -> Connection:
        if call.resume_from is not None:
            return await adopt(self._target, self.dialer, call, channel)
        use = self._use_of(call)
        can_be_asked = use is Use.LEASE or use is Use.SHARE
        if call.session is not None:
            if call.session.closed:
                raise NotDelivered("session_closed", "The client's session has ended.")
            session = await self._acquire(call, call.session, Use.RIDE)
            return Lease(session, Use.RIDE, call, channel, can_be_asked=can_be_asked)
        key = (call.caller.id, codec.key_of(call.client.capabilities))
        session = await self._acquire(call, key, use)
        if use is Use.WATCH:
            return Watch(session, call, channel, self._watchers, lambda: self._acquire(call, key, use))
        if can_be_asked and session.missed_roots and not session.was_leased:
            # It holds nothing of the caller's yet, and a new session will ask for the roots again.
            self._target.pool.retire(session)
            self._target.pool.release(session, use)
            session = await self._acquire(call, key, use)
        return Lease(session, use, call, channel, can_be_asked=can_be_asked)

    def _acquire(self, call: Call, key: Hashable, use: Use) -> Awaitable[Session]:
        return self._target.pool.acquire(key, call.caller.id, use, lambda: self._new_session(call))

    def _new_session(self, call: Call) -> Session:
        capabilities = declared_capabilities(call.client, LATEST_LEGACY)
        return Session(self._target, self.dialer, call, capabilities, self._watchers.publish)

    def _use_of(self, call: Call) -> Use:
        method = call.method
        if method == mcp.LISTEN:
            return Use.WATCH
        if method in mcp.HARMLESS or call.is_notification:
            return Use.RIDE
        if method == mcp.READ_RESOURCE and (call.name or "").startswith("ui://"):
            return Use.FOLLOW
        multiplex = self._target.settings.sessions.multiplex
        if multiplex and isinstance(multiplex, list):
            name = call.name or ""
            multiplex = method == mcp.CALL_TOOL and any(fnmatchcase(name, pattern) for pattern in multiplex)
        return Use.SHARE if multiplex else Use.LEASE
