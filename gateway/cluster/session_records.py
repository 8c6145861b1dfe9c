"""A legacy client's session in the store, from which any replica can serve it again."""

import asyncio
import hashlib
from dataclasses import replace
from functools import partial

from gateway.cluster.services import Services
from gateway.downstream.legacy.session import ServedSession
from gateway.exchange.background import spawn
from gateway.exchange.call import Caller
from gateway.exchange.faults import Fault
from gateway.exchange.reply import Incoming
from gateway.wire import codec
from gateway.wire.codec import Json

ENDED: Json = {"ended": True}


def admits(record: Json, caller: Caller) -> bool:
    """The same test as an open session's own."""
    is_opener = not record["opener"]["verified"] or record["opener"]["id"] == caller.id
    return is_opener and record["environment"] == codec.digest(dict(caller.environment))


class SessionRecords:
    """Only a session's owner writes what the client set. `holders` are the replicas that may be running its calls."""

    def __init__(self, services: Services) -> None:
        # The record last seen of each session that is open here, for when the store is down.
        self.known: dict[str, Json] = {}
        self.life = services.route.settings.sessions.client_idle_timeout
        self._services = services
        self._sessions = services.route.endpoint.legacy.sessions
        self._adoptions: dict[str, asyncio.Task[None]] = {}

    def key(self, session_id: str) -> str:
        # The id is a credential, and keys are not sealed.
        digest = hashlib.sha256(f"{self._services.route.name}/{session_id}".encode(errors="replace")).hexdigest()
        return f"session:{digest[:32]}"

    def is_owner(self, session_id: str) -> bool:
        return self.known.get(session_id, {}).get("owner") == self._services.replica

    def describe(self, session: ServedSession) -> Json:
        state, opener = session.state, session.opener
        return {
            "owner": self._services.replica,
            "handshake": session.handshake,
            "opener": {"id": opener.id, "verified": opener.verified, "checked_upstream": opener.checked_upstream},
            "environment": codec.digest(dict(opener.environment)),
            "server_era": state.server and state.server.era,
            "log_level": state.log_level,
            "subscriptions": sorted(state.subscriptions),
        }

    def register(self, session: ServedSession, record: Json) -> None:
        self.known[session.state.id] = record
        session.state.on_close.append(partial(self._closed, session.state.id))

    async def read(self, session_id: str) -> Json | None:
        records, key = self._services.records, self.key(session_id)
        record = await records.read(key, self.life)
        if record is None and self.is_owner(session_id):
            await self.save(session_id)
            return self.known.get(session_id)
        if record is None and await self._services.membership.settle():
            record = await records.read(key, self.life)
        self._note(session_id, record)
        return record

    def _note(self, session_id: str, record: Json | None) -> None:
        if (session := self._sessions.get(session_id)) is None or session_id not in self.known:
            return
        if record is None or record == ENDED:
            del self.known[session_id]
            session.state.close()
            return
        was_owner, self.known[session_id] = self.is_owner(session_id), record
        if not (was_owner and self.is_owner(session_id)):
            session.state.log_level = record["log_level"]
            session.state.subscriptions = set(record["subscriptions"])
        if not self.is_owner(session_id):
            session.own_stream.detach()

    async def save(self, session_id: str) -> None:
        """Also renews the record's life."""
        if (session := self._sessions.get(session_id)) is None or not self.is_owner(session_id):
            return
        records, last = self._services.records, self.known[session_id]

        def change(current: Json | None) -> Json | None:
            if current is not None and current.get("owner") != self._services.replica:
                return None
            return (current or last) | self.describe(session)

        self._note(session_id, await records.update(self.key(session_id), change, self.life))

    async def join(self, session_id: str, seen: Json, *, as_owner: bool) -> Json | None:
        """Becomes a holder, and the owner too unless another replica has replaced the one in `seen`."""
        services = self._services
        gone = {name for name in seen["holders"] if await services.membership.standing(name) == "dead"}

        def change(current: Json | None) -> Json | None:
            if current is None or current == ENDED:
                return None
            joined = current | {"holders": sorted({*current["holders"], services.replica} - gone)}
            return joined | {"owner": services.replica} if as_owner and current["owner"] == seen["owner"] else joined

        record = await services.records.update(self.key(session_id), change, self.life)
        self._note(session_id, record)
        return record

    async def open_here(self, session_id: str, record: Json, incoming: Incoming) -> None:
        if session_id not in self._adoptions:
            if session_id in self._sessions:
                return
            self._adoptions[session_id] = spawn(self._adopt(session_id, record, incoming))
        await asyncio.shield(self._adoptions[session_id])

    async def _adopt(self, session_id: str, record: Json, incoming: Incoming) -> None:
        """Toward a legacy server this opens a new upstream session, with the log level and subscriptions restored."""
        try:
            opener = replace(incoming.caller, **record["opener"])
            legacy = self._services.route.endpoint.legacy
            session = legacy.open_session(replace(incoming, caller=opener), record["handshake"], session_id)
            session.admit(incoming.caller)
            session.state.log_level, session.state.subscriptions = record["log_level"], set(record["subscriptions"])
            try:
                if (outcome := await session.initialize()).is_error or session.state.closed:
                    raise Fault("upstream_refused", f"The session cannot move here: {outcome.body.get('message')}")
            except BaseException:
                session.state.close()
                raise
            self.register(session, record)
        finally:
            del self._adoptions[session_id]

    def _closed(self, session_id: str) -> None:
        """A legacy server's state ended with it, so the client must get 404. Otherwise it can open here again."""
        is_owner, record = self.is_owner(session_id), self.known.pop(session_id, None)
        if is_owner and record and record["server_era"] == "legacy" and not self._services.membership.is_draining:
            records, replica = self._services.records, self._services.replica
            ending = records.update(
                self.key(session_id), lambda now: ENDED if now and now.get("owner") == replica else None, self.life
            )
            records.in_background(ending)

    def refresh(self, *, only_active: bool) -> None:
        for session_id in self.known:
            if self._sessions[session_id].state.activity or (not only_active and self.is_owner(session_id)):
                self._services.records.in_background(self.read(session_id))
