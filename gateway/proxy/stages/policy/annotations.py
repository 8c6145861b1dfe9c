"""Asks the server which tools are destructive and which only read, for the rules that depend on that."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gateway.core.clock import Clock
from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.ports import Handler, pages
from gateway.core.exchange.question import NoChannel
from gateway.core.kept import drop_oldest
from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway_rules import LATEST_LEGACY

FRESH_SECONDS = 10.0
_MAX_LISTS = 1024


def is_destructive(tool: Json) -> bool:
    """By the specification's defaults, a tool is destructive unless it says that it is not, or that it only reads."""
    hints = jsonrpc.object_at(tool, "annotations")
    return hints.get("readOnlyHint") is not True and hints.get("destructiveHint") is not False


class _Hints(NamedTuple):
    is_destructive: bool
    is_read_only: bool


_UNLISTED = _Hints(is_destructive=True, is_read_only=False)


@dataclass(slots=True)
class _ListedHints:
    fetched_at: float
    # None while the list is being read, or if that failed.
    tools: dict[str, _Hints] | None = None
    is_read: asyncio.Event = field(default_factory=asyncio.Event)


class ToolAnnotations:
    """Lists vary by caller, session and capabilities, so each has its own. None is trusted for long."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lists: dict[str, _ListedHints] = {}

    def forget(self) -> None:
        self._lists = {}

    async def is_destructive(self, call: Call, inner: Handler) -> bool:
        """The call has the server's name for its tool. A tool that the server does not list counts as destructive."""
        return (await self._hints(call, inner)).is_destructive

    async def is_read_only(self, call: Call, inner: Handler) -> bool:
        return (await self._hints(call, inner)).is_read_only

    def may_be_read_only(self, call: Call) -> bool:
        """By the latest list, without asking the server."""
        latest = next(reversed(self._lists.values()), None)
        return latest is None or latest.tools is None or latest.tools.get(call.name or "", _UNLISTED).is_read_only

    async def _hints(self, call: Call, inner: Handler) -> _Hints:
        name, lists, now = call.name or "", self._lists, self._clock.now()
        asker = call.caller.owner_and_query, call.session and call.session.id, call.client.capabilities
        key = codec.digest([*asker, _destination(call)])
        # Parallel calls share one reading. If it fails or is cancelled they share one more, and then each tries alone.
        for _ in range(2):
            if (listed := lists.get(key)) is None or now - listed.fetched_at >= FRESH_SECONDS:
                break
            is_being_read = not listed.is_read.is_set()
            await listed.is_read.wait()
            if listed.tools is not None and (is_being_read or name in listed.tools):
                return listed.tools.get(name, _UNLISTED)
        lists.pop(key, None)
        lists[key] = listed = _ListedHints(now)  # if `forget` is called meanwhile, no later call will find it
        drop_oldest(lists, keep=_MAX_LISTS)
        try:
            listed.tools = await _fetch(call, inner)
        finally:
            listed.is_read.set()
        return listed.tools.get(name, _UNLISTED)


def _destination(call: Call) -> object:
    """What decides which of the route's servers gets the call."""
    share = call.placement.share if call.placement.own_share is None else call.placement.own_share
    return [share, call.conversation.key] if 0 < share < 100 and call.conversation else share


async def _fetch(call: Call, inner: Handler) -> dict[str, _Hints]:
    found: dict[str, _Hints] = {}

    def request(params: Json) -> Awaitable[Outcome]:
        listing = call.aside(mcp.LIST_TOOLS, params)
        listing.placement.own_share = call.placement.own_share
        if call.client.era == "legacy":  # the oldest revision has no annotations, and its translation drops them
            listing.client = replace(call.client, revision=LATEST_LEGACY)
        return inner(listing, NoChannel())

    async for page in pages(request):
        if page.is_error:
            break
        for tool in tools if isinstance(tools := page.body.get("tools"), list) else ():
            if isinstance(tool, dict) and isinstance(name := tool.get("name"), str):
                only_reads = jsonrpc.object_at(tool, "annotations").get("readOnlyHint") is True
                namesake = found.get(name, _Hints(is_destructive=False, is_read_only=True))
                found[name] = _Hints(
                    namesake.is_destructive or is_destructive(tool), namesake.is_read_only and only_reads
                )
    return found
