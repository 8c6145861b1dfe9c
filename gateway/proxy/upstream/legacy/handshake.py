"""Opens a link to a legacy server, on whichever transport it has, and initializes it."""

import contextlib
from collections.abc import Awaitable
from typing import Protocol

from gateway.core.exchange.call import Caller, Server
from gateway.core.exchange.faults import Challenge, Fault, HandshakeRefused, NotDelivered, ServerBusy, Stale
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.core.wire.revisions import LEGACY_REVISIONS
from gateway.proxy.upstream.target import Target
from gateway.proxy.upstream.transports.http_errors import HttpError
from gateway.proxy.upstream.transports.http_reply import OldSseStream
from gateway.proxy.upstream.transports.launcher import Launcher
from gateway.proxy.upstream.transports.link import Link, LinkOwner
from gateway.proxy.upstream.transports.old_sse import ForeignEndpoint, OldSseLink
from gateway.proxy.upstream.transports.stdio import Process, StdioLink
from gateway.proxy.upstream.transports.streamable import StreamableLink
from gateway.telemetry.redaction.scrubber import REDACTED
from gateway.telemetry.redaction.secrets import ServerSecrets


class Opening(LinkOwner, Protocol):
    """The session that is being opened. It owns `link` from the moment that one is set."""

    caller: Caller
    link: Link | None


class Dialer:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.transport = "stdio" if target.launcher else target.settings.upstream.transport

    async def initialize(self, session: Opening, params: Json) -> Server:
        try:
            server = await self._connect(session, params)
        except Fault as fault:
            if self._target.http is not None and not isinstance(fault, ServerBusy):
                self.transport = self._target.settings.upstream.transport
            if isinstance(fault, NotDelivered) and not isinstance(fault, Stale):
                raise
            raise HandshakeRefused(f"The server did not complete `initialize`: {_cause(fault)}") from None
        assert session.link is not None
        session.link.revision, server.has_sessions = server.revision, session.link.has_session
        return server

    async def _connect(self, session: Opening, params: Json) -> Server:
        http, launcher = self._target.http, self._target.launcher
        if launcher is not None:
            return await self._connect_to_child(launcher, session, params)
        assert http is not None
        # Another session may settle the transport while this one waits.
        transport = self.transport
        if transport == "sse":
            return await self._connect_by_old_sse(session, params)
        try:
            session.link = StreamableLink(http, session, self._target.clock)
            server = await self._negotiate(session, params)
        except (HttpError, OldSseStream) as refusal:
            if transport != "auto" or (isinstance(refusal, HttpError) and refusal.http_status not in (400, 404, 405)):
                raise
            try:
                return await self._connect_by_old_sse(session, params)
            except (Challenge, ServerBusy, ForeignEndpoint):
                raise
            except Fault:
                raise refusal from None
        self.transport = "streamable-http"
        return server

    async def _connect_to_child(self, launcher: Launcher, session: Opening, params: Json) -> Server:
        def shake_hands(process: Process) -> Awaitable[Server]:
            session.link = StdioLink(process, session, self._target.settings.limits, self._target.wire_log)
            return self._negotiate(session, params)

        try:
            return await launcher.open(session.caller.environment, shake_hands, params)
        except HandshakeRefused:
            if isinstance(session.link, StdioLink) and session.link.process.is_writable:  # it may be modern
                launcher.hand_back(session.link.detach())
                session.link = None
            raise

    async def _connect_by_old_sse(self, session: Opening, params: Json) -> Server:
        assert self._target.http is not None
        session.link = link = OldSseLink(self._target.http, session)
        await link.open()
        server = await self._negotiate(session, params)
        self.transport = "sse"
        return server

    async def _negotiate(self, session: Opening, params: Json) -> Server:
        outcome = await _initialize(session, params)
        if outcome.is_error and (offered := _offered_revision(outcome.body)) not in (None, params["protocolVersion"]):
            with contextlib.suppress(Fault):
                outcome = await _initialize(session, params | {"protocolVersion": offered})
        if outcome.is_error:
            scrubber = ServerSecrets(self._target.settings.upstream).of(session.caller)
            said = scrubber.text(outcome.body["message"], REDACTED)
            raise HandshakeRefused(f"The server refused `initialize`: {said[:300]}")
        revision = outcome.body.get("protocolVersion")
        if revision not in LEGACY_REVISIONS:
            raise HandshakeRefused(
                f"The server chose the revision {str(revision)[:40]!r}, which has no handshake here."
            )
        return Server("legacy", revision, outcome.body)


async def _initialize(session: Opening, params: Json) -> Outcome:
    assert session.link is not None
    if isinstance(session.link, StdioLink) and session.link.process.greeting is not None:
        return Outcome.of_response(session.link.process.greeting[1])
    message = jsonrpc.request(session.link.next_id(), mcp.INITIALIZE, params)
    return Outcome.of_response(await session.link.request(message, session, session.receive))


def _offered_revision(error: Json) -> str | None:
    supported = jsonrpc.object_at(error, "data").get("supported")
    return (
        max((item for item in supported if item in LEGACY_REVISIONS), default=None) if type(supported) is list else None
    )


def _cause(fault: Fault) -> str:
    cause = getattr(fault, "cause", None)
    if isinstance(fault, HttpError) and fault.http_status == 404:
        return f"{cause}. Check the path of its URL, which is often /mcp."
    return f"{cause}." if cause else fault.message
