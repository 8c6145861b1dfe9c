"""A session's resource subscriptions: one upstream for each URI, however many streams want it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable

from gateway.core.background import spawn
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json


class Subscriptions:
    def __init__(self, ask_server: Callable[[str, Json], Awaitable[Outcome]]) -> None:
        self._ask_server = ask_server
        self._wanted: Counter[str] = Counter()
        self._held: set[str] = set()
        # Keeps a late unsubscribe from undoing a new subscribe.
        self._turn = asyncio.Lock()

    async def add(self, uris: list[str]) -> list[str]:
        """The URIs that the server accepted. Call `remove` with the same list, even if this raises."""
        self._wanted.update(uris)
        async with self._turn:
            for uri in uris:
                if uri not in self._held and not (await self._ask_server(mcp.SUBSCRIBE, {"uri": uri})).is_error:
                    self._held.add(uri)
        return [uri for uri in uris if uri in self._held]

    def remove(self, uris: Iterable[str], *, tell_server: bool) -> None:
        unwanted = []
        for uri in uris:
            self._wanted[uri] -= 1
            if not self._wanted[uri]:
                del self._wanted[uri]
                unwanted.append(uri)
        if unwanted and tell_server:
            spawn(self._unsubscribe(unwanted))

    async def _unsubscribe(self, uris: list[str]) -> None:
        async with self._turn:
            for uri in uris:
                if uri in self._held and uri not in self._wanted:
                    self._held.remove(uri)
                    await self._ask_server(mcp.UNSUBSCRIBE, {"uri": uri})
