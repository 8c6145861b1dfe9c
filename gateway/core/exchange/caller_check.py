"""Asks the server whether it accepts a caller, before the gateway serves that caller something itself."""

from gateway.core.exchange.call import Call
from gateway.core.exchange.faults import Fault
from gateway.core.exchange.ports import Handler
from gateway.core.exchange.question import NoChannel
from gateway.core.wire import mcp


async def check_caller(call: Call, handler: Handler) -> None:
    """Raises the server's challenge if it does not accept the call's credentials."""
    if (outcome := await handler(call.aside(mcp.DISCOVER, {}), NoChannel())).is_error:
        cause = f"The server did not confirm the caller: {outcome.body['message'][:300]}"
        raise Fault("upstream_refused", cause, status=502)
