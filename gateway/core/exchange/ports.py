"""The seams between the layers. Cancelling the task that awaits a call cancels the call."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from gateway.core.exchange.call import Call, Server
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Channel, NoChannel
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json

# Runs a call to its outcome, or raises a `Fault`. A stage is a handler that wraps another.
Handler = Callable[[Call, Channel], Awaitable[Outcome]]


class Connection(Protocol):
    """A call's hold on a server, until it is released. Messages are in the server's revision."""

    server: Server
    # Whether a `tools/call` must carry `Mcp-Param-*` headers.
    mirrors_parameters: bool

    async def request(self, method: str, params: Json, headers: Mapping[str, str] | None = None) -> Outcome:
        """Every upstream also takes `server/discover` and `subscriptions/listen`, whatever its era."""

    async def notify(self, method: str, params: Json) -> None: ...

    def abandon(self) -> None:
        """Says that the server may still act for this call, and ask questions, although no request is open."""

    def release(self) -> None: ...


class Upstream(Protocol):
    """Gives a call a connection to the server, in an era that the server speaks."""

    async def connect(self, call: Call, channel: Channel) -> Connection:
        """Sets `call.server` before anything reaches the channel."""


async def check_caller(call: Call, handler: Handler) -> None:
    """Raises the server's challenge if it does not accept the call's credentials."""
    if (outcome := await handler(call.aside(mcp.DISCOVER, {}), NoChannel())).is_error:
        cause = f"The server did not confirm the caller: {outcome.body['message'][:300]}"
        raise Fault("upstream_refused", cause, status=502)
