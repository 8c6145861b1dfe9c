"""Which modern revisions a server offers, and which of them a client's calls use."""

from collections.abc import Awaitable, Callable, Sequence

from gateway.core.wire import jsonrpc
from gateway.core.wire.codec import Json
from gateway.core.wire.revisions import MODERN_REVISIONS
from gateway_rules import LATEST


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


async def ask_once_more(discover: Callable[[], Awaitable[Json]]) -> Json:
    """A server that is being replaced may refuse a revision and yet list it. As the SDKs do, this then asks again."""
    response = await discover()
    is_listed = LATEST in revisions_offered(response, "")
    return await discover() if "error" in response and is_listed else response


def nearest(offered: Sequence[str], wanted: str) -> str:
    """The client's own revision if it is offered, else the newest one before it, else the oldest one after it."""
    return max((revision for revision in offered if revision <= wanted), default=offered[0])
