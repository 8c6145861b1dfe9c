"""What a route gives to both of its downstreams."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gateway.config.settings import RouteSettings
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.handover import NO_HANDOVER, Handover
from gateway.core.exchange.ports import Handler, check_caller
from gateway.core.wire.sealing import Sealer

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
        await check_caller(call, self.handler)


def trace_headers(headers: Mapping[str, str] | None) -> Mapping[str, str] | None:
    if headers is None or _TRACE_HEADERS[0] not in headers:
        return None
    return {name: headers[name] for name in _TRACE_HEADERS if name in headers}
