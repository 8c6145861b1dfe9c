"""What a route gives to both of its downstreams."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from gateway.config.settings import RouteSettings
from gateway.core.background import spawn
from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Challenge, Fault, as_fault
from gateway.core.exchange.ports import Handler, check_caller
from gateway.core.exchange.reply import Reply, refuse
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
    on_refused_retry: list[Callable[[Call, Fault], None]] = field(default_factory=list)

    @contextmanager
    def admitting(self, retry: Call) -> Iterator[None]:
        """A retry that is refused in here passes no stage, so this reports it."""
        try:
            yield
        except Fault as fault:
            for observer in self.on_refused_retry:
                observer(retry, fault)
            raise

    async def check_caller(self, call: Call) -> None:
        await check_caller(call, self.handler)

    def accept(self, work: Callable[[], Awaitable[object]], reply: Reply) -> None:
        """For a message that gets no response. Only a challenge is refused, as any refusal may fail the transport."""

        async def run() -> None:
            try:
                await work()
            except Challenge as challenge:
                refuse(reply, None, challenge)
            except Exception as error:
                self.on_refusal(as_fault(error))
            reply.finish(None, 202)

        spawn(run())


def trace_headers(headers: Mapping[str, str] | None) -> Mapping[str, str] | None:
    if headers is None or _TRACE_HEADERS[0] not in headers:
        return None
    return {name: headers[name] for name in _TRACE_HEADERS if name in headers}
