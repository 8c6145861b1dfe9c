"""The requests that only change a legacy client's session. A modern server has none of them."""

import contextlib

from gateway.config.settings import RouteSettings
from gateway.core.exchange.call import Call, ClientSession
from gateway.core.exchange.faults import ClientFault, Fault, LimitFault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Connection
from gateway.core.wire import jsonrpc, mcp
from gateway.proxy.bridge.feed import Feed

SESSION_METHODS = frozenset({mcp.PING, mcp.SET_LEVEL, mcp.SUBSCRIBE, mcp.UNSUBSCRIBE})


async def serve_session_method(call: Call, connection: Connection, feed: Feed, settings: RouteSettings) -> Outcome:
    session, uri, max_subscriptions = call.session, call.params.get("uri"), settings.limits.max_subscriptions
    assert session is not None
    is_new = call.method == mcp.SUBSCRIBE and isinstance(uri, str) and uri not in session.subscriptions
    if is_new and len(session.subscriptions) >= max_subscriptions:
        raise LimitFault("subscription_limit", f"A session has {max_subscriptions} at most (limits.max_subscriptions).")
    # A session that all clients share must not take on one client's level or lose another's subscription.
    if connection.server.era == "modern" or settings.sessions.state == "shared":
        return await _stand_in(call, session, feed)
    outcome = await connection.request(call.method, call.params)
    if not outcome.is_error:
        _remember(call, session)  # for the next upstream session, should this one be lost
    return outcome


def _remember(call: Call, session: ClientSession) -> None:
    uri, level = call.params.get("uri"), call.params.get("level")
    if call.method == mcp.SET_LEVEL and level in mcp.LOG_LEVELS:
        session.log_level = level
    elif call.method == mcp.SUBSCRIBE and isinstance(uri, str):
        session.subscriptions.add(uri)
    elif call.method == mcp.UNSUBSCRIBE and isinstance(uri, str):
        session.subscriptions.discard(uri)


async def _stand_in(call: Call, session: ClientSession, feed: Feed) -> Outcome:
    if call.method == mcp.SET_LEVEL:
        if call.params.get("level") not in mcp.LOG_LEVELS:
            raise ClientFault("invalid_params", f"The level must be one of {', '.join(mcp.LOG_LEVELS)}.")
        _remember(call, session)
    elif call.method != mcp.PING:
        if not isinstance(uri := call.params.get("uri"), str):
            raise ClientFault("invalid_params", f"{call.method} needs a uri.")
        if call.method == mcp.SUBSCRIBE and not await feed.subscribe(uri):
            return Outcome.error(jsonrpc.INVALID_PARAMS, "The server does not send updates for that resource.")
        if call.method == mcp.UNSUBSCRIBE and uri in session.subscriptions:
            _remember(call, session)
            with contextlib.suppress(Fault):  # the next stream will leave it out
                await feed.open()
    return Outcome({})
