"""Keeps things for a client that may come back for them, within limits on their number, their size and their age."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, MutableMapping
from functools import partial
from typing import Any, Generic, TypeVar

from gateway.core.clock import Clock, Deadlines, Timer

T = TypeVar("T", bound=Hashable)


def drop_oldest(entries: MutableMapping[Any, Any], keep: int) -> None:
    """The oldest is the one that was inserted first, unless its owner has moved it to the end."""
    while len(entries) > keep:
        del entries[next(iter(entries))]


class Kept(Generic[T]):
    """Decides when each item must go, and then calls `on_drop`, or `on_expiry` if that is given and its time is up.

    An item is awaited until its client has had it. After that it is fetched, and is kept only in case the client asks
    again. At a limit the fetched items go first, and of each kind the oldest. An awaited item never gives way to
    itself, so a client can fetch even a result that is larger than the limit.
    """

    def __init__(
        self,
        clock: Clock,
        on_drop: Callable[[T], object],
        *,
        max_count: float = math.inf,
        max_bytes: float = math.inf,
        seconds: float | None = None,
        on_expiry: Callable[[T], object] | None = None,
    ) -> None:
        """`seconds` is how long an item is usually kept. All such items share one timer."""
        self.max_count = max_count
        self.max_bytes = max_bytes
        # Each has the size of its items, oldest first.
        self.awaited: OrderedDict[T, int] = OrderedDict()
        self.fetched: OrderedDict[T, int] = OrderedDict()
        self.size = 0
        self._clock = clock
        self._on_drop = on_drop
        self._on_expiry = on_expiry or on_drop
        self._usual_expiry = None if seconds is None else Deadlines[T](seconds, clock, self._expire)
        self._timers: dict[T, Timer] = {}

    def __len__(self) -> int:
        return len(self.awaited) + len(self.fetched)

    def add(self, item: T, size: int = 0, *, seconds: float | None = None, is_fetched: bool = False) -> None:
        """An item that is kept already starts its time anew."""
        self.remove(item)
        (self.fetched if is_fetched else self.awaited)[item] = size
        self.size += size
        if seconds is not None:
            self._timers[item] = self._clock.call_later(seconds, partial(self._expire, item))
        elif self._usual_expiry is not None:
            self._usual_expiry.start(item)
        while len(self) > self.max_count or self.size > self.max_bytes:
            if not self.fetched and len(self.awaited) <= 1:
                break
            self.drop(next(iter(self.fetched or self.awaited)))

    def mark_fetched(self, item: T) -> None:
        if item in self.awaited:
            self.fetched[item] = self.awaited.pop(item)

    def remove(self, item: T) -> None:
        """Stops keeping the item, if it is kept, and tells nobody."""
        self.size -= self.awaited.pop(item, 0) + self.fetched.pop(item, 0)
        if (timer := self._timers.pop(item, None)) is not None:
            timer.cancel()
        elif self._usual_expiry is not None:
            self._usual_expiry.stop(item)

    def drop(self, item: T) -> None:
        self.remove(item)
        self._on_drop(item)

    def _expire(self, item: T) -> None:
        self.remove(item)
        self._on_expiry(item)

    def close(self) -> None:
        for item in [*self.fetched, *self.awaited]:
            self.drop(item)
        if self._usual_expiry is not None:
            self._usual_expiry.close()
