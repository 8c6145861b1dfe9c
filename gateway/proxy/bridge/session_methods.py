"""What a legacy client expects and a modern server lacks: its description, and the requests that change a session."""

import contextlib

from gateway import __version__
from gateway.config.settings import RouteSettings
from gateway.core.exchange.call import Call, Client, ClientSession, Server
from gateway.core.exchange.faults import ClientFault, Fault, LimitFault
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Connection
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.core.wire.revisions import MODERN_REVISIONS
from gateway.proxy.bridge.feed import Feed
from gateway_rules import REVISIONS

_UNNAMED = {"name": "mcp-era-gateway", "version": __version__}
_LEGACY_MEMBERS = ("protocolVersion", "serverInfo")
_MODERN_MEMBERS = ("supportedVersions", "resultType", "ttlMs", "cacheScope")

SESSION_METHODS = frozenset({mcp.PING, mcp.SET_LEVEL, mcp.SUBSCRIBE, mcp.UNSUBSCRIBE})


def describe(client: Client, server: Server, description: Json, capabilities: Json) -> Json:
    """`capabilities` are already the ones that the client may be told."""
    described = description | {"capabilities": capabilities}
    if client.era == "modern":
        offered = description.get("supportedVersions")
        if server.era == "modern" and isinstance(offered, list) and client.revision in offered:
            return described | {"supportedVersions": [revision for revision in offered if revision in REVISIONS]}
        return _without(described, _LEGACY_MEMBERS) | {"supportedVersions": MODERN_REVISIONS}
    if server.era == "modern":
        info = jsonrpc.object_at(jsonrpc.object_at(description, "_meta"), mcp.META_SERVER_INFO)
        described = _without(mcp.without_meta(described, mcp.META_SERVER_INFO), _MODERN_MEMBERS)
        described["serverInfo"] = _UNNAMED | info
    return described | {"protocolVersion": client.revision}


def _without(value: Json, names: tuple[str, ...]) -> Json:
    return {name: member for name, member in value.items() if name not in names}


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
