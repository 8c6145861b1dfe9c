"""The seams between the layers. Cancelling the task that awaits a call cancels the call."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from gateway.core.exchange.call import Call, Server
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import Channel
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
