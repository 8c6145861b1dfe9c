"""HTTP+SSE, the transport of 2024-11-05: one stream down, and POSTs to an address that the stream names."""

import asyncio
import secrets
from collections.abc import Callable, Mapping

from aiohttp import web

from gateway.core.background import spawn
from gateway.core.clock import Clock, Deadlines
from gateway.core.exchange.call import Caller
from gateway.core.exchange.faults import LimitFault, invalid_request
from gateway.core.exchange.reply import Incoming, Reply, refuse
from gateway.core.wire import mcp, sse
from gateway.limits.callers import ByCaller
from gateway.proxy.listeners.http_io import BodyReader, json_response, stream_response
from gateway.proxy.listeners.messages import TooDeep
from gateway.proxy.listeners.outbox import Outbox
from gateway.proxy.listeners.single_stream import SharedStreamReply, SingleStreamClient
from gateway.proxy.listeners.site import Site

# Clients post one message at a time, so waiting to see whether the server refuses the credentials must be brief.
_CHALLENGE_SECONDS = 0.25


class OldSseStreams:
    """Serves `GET /sse`, and keeps the clients whose streams are open."""

    methods = ("GET",)

    def __init__(self, site: Site, clock: Clock, keep_alive: float) -> None:
        self.site = site
        self.clients: dict[str, tuple[SingleStreamClient, Caller, Outbox]] = {}
        self._by_caller: ByCaller[str] = ByCaller()
        self._keep_alives: Deadlines[Outbox] = Deadlines(keep_alive, clock, Outbox.wake)
        self.messages_path = ""

    async def serve(
        self, request: web.BaseRequest, caller: Caller, stream_headers: Mapping[str, str] | None
    ) -> web.StreamResponse:
        limits = self.site.limits
        if len(self._by_caller.of(caller.id)) >= limits.max_client_sessions_per_caller:
            cause = "This caller has too many streams open (limits.max_client_sessions_per_caller)."
            raise LimitFault("session_limit", cause)
        if len(self.clients) >= limits.max_client_sessions:
            raise LimitFault("session_limit", "The gateway has too many streams open (limits.max_client_sessions).")
        stream_id, outbox = self.site.stream_id_prefix + secrets.token_urlsafe(24), Outbox(limits.max_backlog_bytes)
        outbox.start_stream()
        client = SingleStreamClient(self.site.endpoint, outbox, caller, lambda: outbox.finish(None))
        self.clients[stream_id] = (client, caller, outbox)
        self._by_caller.add(stream_id, caller.id)
        try:
            # The query comes back with each POST, which is then from the same caller.
            address = f"{self.messages_path}?session={stream_id}" + (f"&{caller.query}" if caller.query else "")
            opening = sse.encode(address.encode(), name=b"endpoint")
            return await stream_response(request, outbox, self._keep_alives, stream_headers, opening)
        finally:
            del self.clients[stream_id]
            self._by_caller.discard(stream_id)
            outbox.finish(None)
            client.close()

    def close(self, whose: Callable[[Caller], bool] = lambda caller: True) -> None:
        for _, caller, outbox in self.clients.values():
            if whose(caller):
                outbox.finish(None)


class OldSseMessages:
    """Serves `POST /messages`, and gives each message to its stream's client."""

    methods = ("POST",)

    def __init__(self, streams: OldSseStreams, bodies: BodyReader) -> None:
        self._bodies = bodies
        self._streams = streams
        self._endpoint = streams.site.join_streams(self)

    async def serve(
        self, request: web.BaseRequest, caller: Caller, stream_headers: Mapping[str, str] | None
    ) -> web.StreamResponse:
        stream_id = request.query.get("session", "")
        try:
            message = await self._bodies.read_message(request, self._streams.site.limits)
        except TooDeep as fault:
            if fault.request_id is not None and (client := self._client_of(stream_id, caller)) is not None:
                client.refuse(fault)  # some clients only log a POST that failed
            raise
        receipt = Outbox(0)
        self._endpoint.handle(Incoming("POST", message, caller, None, stream_id), receipt)
        if not receipt.is_finished:
            await receipt.changed()
        return json_response(receipt.body, receipt.status, receipt.headers)

    def handle(self, incoming: Incoming, reply: Reply) -> None:
        """The reply is only the POST's status. The response travels on the stream."""
        message, caller = incoming.message, incoming.caller
        if (client := self._client_of(incoming.session_id or "", caller)) is None:
            cause = "Session not found: its event stream has ended. Open it again."
            self._streams.site.on_refusal(fault := invalid_request(cause, status=404, reason="unknown_session"))
            refuse(reply, None, fault)
            return
        is_initialize = isinstance(message, dict) and message.get("method") == mcp.INITIALIZE
        on_stream = client.post(message, caller, holds_challenge=is_initialize or caller.checked_upstream)
        spawn(_acknowledge(on_stream, reply, None if is_initialize else _CHALLENGE_SECONDS))

    def _client_of(self, stream_id: str, caller: Caller) -> SingleStreamClient | None:
        """Without verified credentials, the stream's address is the proof."""
        if (found := self._streams.clients.get(stream_id)) is None:
            return None
        client, opener, _ = found
        has_same_start = (caller.environment, caller.query) == (opener.environment, opener.query)
        is_opener = caller.id == opener.id or (not opener.verified and has_same_start)
        return client if is_opener else None


async def _acknowledge(on_stream: SharedStreamReply, reply: Reply, timeout: float | None) -> None:
    if on_stream.holds_challenge:
        await asyncio.wait([on_stream.settled], timeout=timeout)
        on_stream.holds_challenge = False
    reply.finish(on_stream.body, on_stream.status, on_stream.headers if on_stream.body else None)
