"""Which calls act on a server."""

from gateway.core.exchange.call import Call
from gateway.core.wire import mcp


def may_change_state(call: Call) -> bool:
    """False for what only looks at the server: lists, pings, and the views of Apps."""
    if call.method == mcp.CALL_TOOL:
        return not call.is_notification
    is_view = call.method == mcp.READ_RESOURCE and (call.name or "").startswith("ui://")
    return call.method not in mcp.HARMLESS and not call.is_notification and not is_view
