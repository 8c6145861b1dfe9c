"""Takes a call in the client's revision to a server in its own, and the outcome back."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.config.settings import RouteSettings
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import (
    Fault,
    HandshakeRefused,
    MissingCapability,
    Stale,
    UnknownOutcome,
    for_harmless_request,
    foreign_state,
)
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Connection, Upstream
from gateway.core.exchange.question import Channel
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.bridge.catalog import ToolCatalog, without_illegal_tools
from gateway.proxy.bridge.feed import Feed
from gateway.proxy.bridge.relay import Relay, SessionRelay
from gateway.proxy.bridge.server_tasks.adapter import TaskAdapter, offer_tasks, refusal_across_eras, with_task_support
from gateway.proxy.bridge.session_methods import SESSION_METHODS, describe, serve_session_method
from gateway.proxy.bridge.silence import SilenceTimer, Watchdog
from gateway.proxy.bridge.url_required import UrlRequired
from gateway.proxy.bridge.wrong_era import with_fix_named, with_pin_named
from gateway_rules import Rule, Untranslatable


class Bridge:
    """The handler that runs a call on one server."""

    def __init__(
        self,
        upstream: Upstream,
        settings: RouteSettings,
        clock: Clock,
        fired: Callable[[Call, Rule], None],
        feeds_from: Upstream | None = None,
    ) -> None:
        """`feeds_from` serves the feeds of legacy clients, whose sessions may outlive this bridge's server."""
        self._feeds_from = feeds_from or upstream
        self._upstream = upstream
        self._settings = settings
        self._clock = clock
        self._fired = fired
        self._catalog = ToolCatalog()
        self._tasks = TaskAdapter(self._catalog, settings, clock)
        self._watchdog = Watchdog(clock)

    async def __call__(self, call: Call, channel: Channel) -> Outcome:
        try:
            return await self._handle(call, channel)
        except Fault as fault:
            if call.method in mcp.HARMLESS:
                raise for_harmless_request(fault) from None
            raise

    async def _handle(self, call: Call, channel: Channel) -> Outcome:
        relay = Relay(call, channel, self._fired, self._settings.timeouts.park)
        if call.session is not None:
            if call.method == mcp.INITIALIZE:
                self._attach_feed(call, channel)
            elif call.method == mcp.LISTEN:
                await Feed.of(call.session).start()
                return Outcome({})
        if call.method == mcp.LISTEN:
            return await self._connect_and_run(call, relay)
        relay.silence = silence = SilenceTimer(
            self._watchdog, call, call.rules.silence_timeout or self._settings.timeouts.silence
        )
        try:
            return await self._connect_and_run(call, relay)
        except asyncio.CancelledError:
            if silence.caused_cancellation():
                cause = f"the server said nothing for {silence.limit:g} s (timeouts.silence), so the call was cancelled"
                raise UnknownOutcome(cause) from None
            raise
        finally:
            silence.end()
            call.url_consents.clear()  # a call that is replayed asks again

    def _attach_feed(self, call: Call, channel: Channel) -> None:
        """The channel of `initialize` is the session's own, already wrapped by every stage."""
        assert call.session is not None
        timeouts = self._settings.timeouts
        relay = SessionRelay(call, channel, self._fired, timeouts.park)
        feed = Feed(self._feeds_from, call, relay, self._clock, timeouts.startup, lambda: self._catalog.forget(call))
        call.session.feed = feed

    async def _connect_and_run(self, call: Call, relay: Relay) -> Outcome:
        try:
            try:
                return await self._run(call, await self._upstream.connect(call, relay), relay)
            except Stale:
                pass  # the server provably did not run the call, so it may be sent once more
            return await self._run(call, await self._upstream.connect(call, relay), relay)
        except (Stale, HandshakeRefused) as refusal:
            raise with_pin_named(call, self._settings.upstream.era, refusal) from None

    async def _run(self, call: Call, connection: Connection, relay: Relay) -> Outcome:
        try:
            if call.retry and "requestState" in call.retry and connection.server.revision != call.client.revision:
                raise foreign_state()
            if call.is_notification:
                await connection.notify(call.method, call.params)
                return Outcome({})
            if call.method in (mcp.DISCOVER, mcp.INITIALIZE):
                return await self._describe(call, connection, relay)
            if call.session is not None and call.method in SESSION_METHODS:
                feed = Feed.of(call.session)
                return await serve_session_method(call, connection, feed, self._settings)
            if call.method in mcp.TASK_METHODS and call.client.era != connection.server.era:
                raise refusal_across_eras(call)
            return await self._forward(call, connection, relay)
        except Untranslatable as error:
            raise Fault("untranslatable", f"The message cannot cross between the revisions: {error}") from None
        except Fault as fault:
            if fault.reason == "question_refused" and relay.lacking:
                raise MissingCapability(relay.lacking) from None
            raise
        finally:
            connection.release()

    async def _describe(self, call: Call, connection: Connection, relay: Relay) -> Outcome:
        outcome = await connection.request(mcp.DISCOVER, call.params if call.method == mcp.DISCOVER else {})
        if outcome.is_error:
            return outcome
        own = jsonrpc.object_at(outcome.body, "capabilities")
        capabilities = offer_tasks(call, connection.server, own, relay.translation.server_capabilities(own))
        if call.session is not None and call.method == mcp.INITIALIZE:
            Feed.of(call.session).capabilities = capabilities
        return Outcome(describe(call.client, connection.server, outcome.body, capabilities))

    async def _forward(self, call: Call, connection: Connection, relay: Relay) -> Outcome:
        method, translation = call.method, relay.translation
        params = translation.request(method, call.params)
        outcome = await self._send(call, connection, relay, params)
        if outcome.code == jsonrpc.URL_ELICITATION_REQUIRED and _can_visit_urls(call, connection):
            waiting = UrlRequired(call, relay, self._settings, self._clock)
            outcome = await waiting.finish(outcome, lambda: self._send(call, connection, relay, params))
        if relay.lacking and outcome.failed and not self._settings.keep_tool_errors:
            raise outcome.for_want_of(relay.lacking)
        if outcome.failed and method in mcp.ASKING:
            outcome = with_fix_named(call, connection.server, outcome)
        if outcome.is_error:
            return Outcome(translation.error(method, call.params, outcome.body), is_error=True)
        if method == mcp.LIST_TOOLS:
            self._catalog.learn(call, outcome.body)
            outcome = Outcome(without_illegal_tools(call, connection, outcome.body))
        if call.client.era == "legacy" and outcome.body.get("resultType", "complete") != "complete":
            # A legacy client would take it for an empty success.
            raise UnknownOutcome("the server returned a kind of result that this client's revision does not have")
        result = translation.result(method, call.params, outcome.body)
        if method == mcp.LIST_TOOLS and connection.server.era == "modern" and call.task_offer.to_client:
            result = with_task_support(result)
        return Outcome(result)

    def _send(self, call: Call, connection: Connection, relay: Relay, params: Json) -> Awaitable[Outcome]:
        if call.method == mcp.CALL_TOOL:
            return self._tasks.call_tool(call, connection, relay, params)
        return connection.request(call.method, params)


def _can_visit_urls(call: Call, connection: Connection) -> bool:
    """Whether the gateway must act on -32042. A legacy client gets the error itself, unless a review shows the URL."""
    is_for_gateway = call.client.era == "modern" or "url" in call.client.reviewed_modes or call.rules.review == "always"
    return is_for_gateway and connection.server.era == "legacy" and call.method in mcp.ASKING
