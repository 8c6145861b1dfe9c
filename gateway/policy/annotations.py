"""Asks the server which tools are destructive, for rules that match on `destructiveHint`."""

from dataclasses import dataclass, replace

from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.ports import Handler
from gateway.exchange.question import NoChannel
from gateway.wire import codec, jsonrpc, mcp
from gateway.wire.codec import Json
from gateway_rules import LATEST_LEGACY

FRESH_SECONDS = 10.0
_MAX_LISTS = 1024
_MAX_PAGES = 1000


def is_destructive(tool: Json) -> bool:
    """By the specification's defaults, a tool is destructive unless it says that it is not, or that it only reads."""
    hints = jsonrpc.object_at(tool, "annotations")
    return hints.get("readOnlyHint") is not True and hints.get("destructiveHint") is not False


@dataclass(slots=True)
class _ListedHints:
    fetched_at: float
    destructive: dict[str, bool]


class ToolAnnotations:
    """Lists vary by caller, session and capabilities, so each has its own. None is trusted for long."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lists: dict[str, _ListedHints] = {}

    def forget(self) -> None:
        self._lists = {}

    async def is_destructive(self, call: Call, inner: Handler) -> bool:
        """The call has the server's name for its tool. A tool that the server does not list counts as destructive."""
        name, lists, now = call.name or "", self._lists, self._clock.now()
        key = codec.digest([call.caller.owner_and_query, call.session and call.session.id, call.client.capabilities])
        listed = lists.get(key)
        if listed is None or name not in listed.destructive or now - listed.fetched_at >= FRESH_SECONDS:
            listed = _ListedHints(now, await _fetch(call, inner))
            lists.pop(key, None)
            lists[key] = listed  # if `forget` was called meanwhile, nobody will find it
            if len(lists) > _MAX_LISTS:
                del lists[next(iter(lists))]
        return listed.destructive.get(name, True)


async def _fetch(call: Call, inner: Handler) -> dict[str, bool]:
    destructive: dict[str, bool] = {}
    params: Json = {}
    for _ in range(_MAX_PAGES):
        listing = call.aside(mcp.LIST_TOOLS, params)
        if call.client.era == "legacy":  # the oldest revision has no annotations, and its translation drops them
            listing.client = replace(call.client, revision=LATEST_LEGACY)
        if (page := await inner(listing, NoChannel())).is_error:
            break
        for tool in tools if isinstance(tools := page.body.get("tools"), list) else ():
            if isinstance(tool, dict) and isinstance(name := tool.get("name"), str):
                destructive[name] = destructive.get(name, False) or is_destructive(tool)
        if page.body.get("nextCursor") in (None, "", params.get("cursor")):
            break
        params = {"cursor": page.body["nextCursor"]}
    return destructive
