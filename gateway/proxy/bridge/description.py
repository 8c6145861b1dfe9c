"""A server's description of itself, as a client of either era expects it."""

from gateway import __version__
from gateway.core.exchange.call import Client, Server
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.core.wire.revisions import MODERN_REVISIONS
from gateway_rules import REVISIONS

_UNNAMED = {"name": "mcp-era-gateway", "version": __version__}
_LEGACY_MEMBERS = ("protocolVersion", "serverInfo")
_MODERN_MEMBERS = ("supportedVersions", "resultType", "ttlMs", "cacheScope")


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
