"""Which modern revisions a server offers, and which of them a client's calls use."""

from collections.abc import Sequence

from gateway.core.wire import jsonrpc
from gateway.core.wire.codec import Json
from gateway.core.wire.revisions import MODERN_REVISIONS


def revisions_offered(response: Json, asked_in: str) -> list[str]:
    """The known revisions, oldest first, that a `server/discover` result or an "unsupported version" error lists."""
    error = jsonrpc.object_at(response, "error")
    is_refusal = error.get("code") == jsonrpc.UNSUPPORTED_VERSION
    if is_refusal:
        listed = jsonrpc.object_at(error, "data").get("supported")
    else:
        listed = jsonrpc.object_at(response, "result").get("supportedVersions")
    if not isinstance(listed, list):
        return []
    return [known for known in MODERN_REVISIONS if known in listed and not (is_refusal and known == asked_in)]


def refuses_what_it_lists(response: Json, asked_in: str) -> bool:
    """A server whose replicas are being replaced may do so. The official SDKs then ask once more."""
    error = jsonrpc.object_at(response, "error")
    listed = jsonrpc.object_at(error, "data").get("supported")
    return error.get("code") == jsonrpc.UNSUPPORTED_VERSION and isinstance(listed, list) and asked_in in listed


def nearest(offered: Sequence[str], wanted: str) -> str:
    """The client's own revision if it is offered, else the newest one before it, else the oldest one after it."""
    return max((revision for revision in offered if revision <= wanted), default=offered[0])
