"""What a route gives to both of its downstreams."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gateway.config.settings import RouteSettings
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.faults import Fault
from gateway.exchange.handover import NO_HANDOVER, Handover
from gateway.exchange.ports import Handler
from gateway.exchange.question import NoChannel
from gateway.wire import mcp
from gateway.wire.sealing import Sealer

_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")


@dataclass(slots=True, frozen=True)
class RouteContext:
    """The settings and services of one route, and the handler that runs its calls."""

    route: str
    replica: str
    settings: RouteSettings
    clock: Clock
    sealer: Sealer
    handler: Handler
    # Told of each request that is refused before it becomes a call.
    on_refusal: Callable[[Fault], None]
    # Gives a new client session the start of its request ids and event ids. Among replicas, that names this one.
    new_id_prefix: Callable[[], str]
    handover: Handover = NO_HANDOVER

    async def check_caller(self, call: Call) -> None:
        """Raises the server's challenge if it no longer accepts the call's credentials."""
        if (outcome := await self.handler(call.aside(mcp.DISCOVER, {}), NoChannel())).is_error:
            cause = f"The server did not confirm the caller: {outcome.body['message'][:300]}"
            raise Fault("upstream_refused", cause, status=502)


def trace_headers(headers: Mapping[str, str] | None) -> Mapping[str, str] | None:
    if headers is None or _TRACE_HEADERS[0] not in headers:
        return None
    return {name: headers[name] for name in _TRACE_HEADERS if name in headers}
