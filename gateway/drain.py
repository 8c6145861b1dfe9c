"""Lets the work of a stopping gateway finish."""

import asyncio
from collections.abc import Awaitable, Collection
from typing import TYPE_CHECKING

from gateway.config.cluster import DrainSettings
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.faults import NotDelivered
from gateway.exchange.log import log
from gateway.exchange.outcome import Outcome
from gateway.exchange.question import Channel
from gateway.listeners.server import HttpServer
from gateway.route import Route
from gateway.wire import mcp

if TYPE_CHECKING:
    from gateway.cluster.cluster import Cluster


_POLL_SECONDS = 0.05
# A connection that was just accepted may not have sent its request yet.
_QUIET_POLLS = 3


async def drain(
    settings: DrainSettings, clock: Clock, routes: Collection[Route], server: HttpServer, cluster: "Cluster | None"
) -> None:
    """Returns as soon as nothing is left, or when the grace period ends."""
    log.info("draining", delay=settings.delay, grace=settings.grace)
    if settings.delay:
        await clock.sleep(settings.delay)
    deadline = clock.now() + settings.grace
    # With a store, retries and answers come through it. Without one, or while it is down, they need the port.
    closes_port = cluster is not None and await cluster.begin_drain()
    if closes_port:
        # asyncio drops a connection that it accepted in the turn before the close. A timer wakes us after those.
        await asyncio.sleep(0.001)
        server.stop_accepting()
    for route in routes:
        _refuse_new_calls(route, only_tied=closes_port)
    quiet = 0
    while quiet < _QUIET_POLLS and clock.now() < deadline:
        for route in routes:
            route.endpoint.end_streams()
        if cluster is not None:
            cluster.relay.end_streams()
        is_busy = server.posts_under_way or any(route.is_busy for route in routes) or (cluster and cluster.is_busy)
        quiet = 0 if is_busy else quiet + 1
        await asyncio.sleep(_POLL_SECONDS)
    log.info("drained", calls_left=sum(route.observer.in_flight for route in routes))


def _refuse_new_calls(route: Route, *, only_tied: bool) -> None:
    """A closed port keeps new calls away, except those of HTTP+SSE clients, which are tied to their stream."""
    handler, sessions = route.context.handler, route.endpoint.legacy.sessions

    def is_tied(call: Call) -> bool:
        session = None if call.session is None else sessions.get(call.session.id)
        return session is not None and not session.is_over_http

    async def refuse() -> Outcome:
        cause = "The gateway is shutting down, and did not send the request. Try again."
        raise NotDelivered("shutting_down", cause, status=503, headers={"Retry-After": "1"})

    def gate(call: Call, channel: Channel) -> Awaitable[Outcome]:
        # A host reads an App's view, and a client its task, on behalf of calls that are already under way.
        is_under_way = call.retry or call.method in mcp.TASK_METHODS or (call.name or "").startswith("ui://")
        passes = is_under_way or call.is_internal or call.is_notification or (only_tied and not is_tied(call))
        return handler(call, channel) if passes else refuse()

    route.context.handler = gate
