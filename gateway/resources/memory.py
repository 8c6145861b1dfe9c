"""Keeps the process within `limits.memory`.

It goes by what the process really uses, so everything counts: parked calls, sessions, tasks and buffers. As that
grows, large messages are first read one at a time, then new work is refused. Nothing under way is ever cancelled.
"""

import asyncio
import functools
import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Self

from gateway.config.limits import LimitSettings
from gateway.config.values import ConfigError
from gateway.exchange.faults import LimitFault

# Smaller messages never wait.
LARGE_BYTES = 128 * 1024
POLL_SECONDS = 0.02
WAIT_SECONDS = 60.0
# Shares of the room between what the idle process uses and the limit.
_IN_PARALLEL, _FOR_NEW_WORK, _AT_MOST = 0.5, 0.75, 0.92
# A message that has been read is still to be joined, parsed, encoded and framed.
_FURTHER_COPIES = 4
# Those copies are made, and show in the measurement, within this time.
_SETTLE_SECONDS = 0.05
# A message whose sender has paused for this long loses its turn.
_STALLED_SECONDS = 1.0
_MEASURE_SECONDS = 0.005
_TRIM_SECONDS = 0.1
_LEAST_ROOM = 8 * 2**20
# What Python's objects for JSON cost, by the character that begins or separates them.
_PARSED_BYTES = {b"{": 100, b"[": 64, b":": 60, b",": 40}
_STATM = Path("/proc/self/statm")


class MemoryBudget:
    """`measure` gives the bytes that the process uses now."""

    def __init__(self, limit: int, measure: Callable[[], int]) -> None:
        self.limit = limit
        self._measure = measure
        self._used = self._idle_use = measure()
        self._measured_at = self._trimmed_at = 0.0
        # The large messages that are being read, the first to begin first.
        self._reading: dict[MemoryTurn, None] = {}
        self._bytes_reading = self._bytes_settling = 0

    def _level(self, share: float) -> float:
        return self._idle_use + share * (self.limit - self._idle_use)

    def _fits(self, more: int, share: float) -> bool:
        now = monotonic()
        if more or now - self._measured_at >= _MEASURE_SECONDS:
            self._used, self._measured_at = self._measure(), now
        if self._used + more > self._level(share) and now - self._trimmed_at >= _TRIM_SECONDS:
            _return_free_memory()
            self._used, self._trimmed_at = self._measure(), now
        return self._used + more <= self._level(share)

    def check_new_work(self) -> None:
        if not self._fits(0, _FOR_NEW_WORK):
            raise self.exhausted(0)

    def check_parsing(self, text: bytes) -> None:
        """A message of many small values takes far more than its length."""
        if len(text) > LARGE_BYTES:
            needed = len(text) + sum(text.count(mark) * cost for mark, cost in _PARSED_BYTES.items())
            if not self._fits(needed, _AT_MOST):
                raise self.exhausted(needed)

    def could_ever_fit(self, needed: int) -> bool:
        return self._idle_use + needed <= self._level(_AT_MOST)

    def exhausted(self, needed: int) -> LimitFault:
        limit = f"{self.limit / 2**20:.0f} MiB (limits.memory)"
        if self.could_ever_fit(needed):
            return LimitFault("memory_limit", f"The gateway is near its {limit}. Try again later.", status=503)
        cause = f"The message would need about {needed / 2**20:.0f} MiB, and the whole gateway has {limit}."
        return LimitFault("memory_limit", cause, status=413)

    def may_read_on(self, turn: "MemoryTurn", growth: int) -> bool:
        self._reading[turn] = None
        self._bytes_reading += growth
        if self._fits(_FURTHER_COPIES * (self._bytes_reading + self._bytes_settling), _IN_PARALLEL):
            return True
        # Several half-read messages must not wait for each other, so the first may use the rest of the room.
        first = next(other for other in self._reading if turn.last_active - other.last_active < _STALLED_SECONDS)
        return first is turn and self._fits(_FURTHER_COPIES * (turn.size + self._bytes_settling), _AT_MOST)

    def end_turn(self, turn: "MemoryTurn") -> None:
        del self._reading[turn]
        self._bytes_reading -= turn.size
        self._bytes_settling += turn.size
        asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self._settled, turn.size)

    def _settled(self, size: int) -> None:
        self._bytes_settling -= size


class MemoryTurn:
    """One reader's place among those of large messages. `end` it after each message."""

    def __init__(self, budget: MemoryBudget | None) -> None:
        self.size = 0
        self.last_active = 0.0
        self._budget = budget
        self._waiting_since: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.end()

    def may_read_on(self, size: int) -> bool:
        """`size` is what has been read of the message. It raises a `LimitFault` where more waiting is of no use."""
        if size < self.size:  # another message has begun
            self.end()
        if (budget := self._budget) is None or size <= LARGE_BYTES:
            return True
        growth, self.size, self.last_active = size - self.size, size, monotonic()
        if budget.may_read_on(self, growth):
            self._waiting_since = None
            return True
        self._waiting_since = self._waiting_since or self.last_active
        needed = (1 + _FURTHER_COPIES) * size
        if not budget.could_ever_fit(needed) or self.last_active - self._waiting_since > WAIT_SECONDS:
            raise budget.exhausted(needed)
        return False

    async def wait_for_room(self, size: int) -> None:
        while not self.may_read_on(size):  # noqa: ASYNC110  # nothing signals that memory was freed
            await asyncio.sleep(POLL_SECONDS)

    def end(self) -> None:
        if self.size and self._budget is not None:
            self._budget.end_turn(self)
        self.size, self._waiting_since = 0, None


def budget_for(limits: LimitSettings) -> MemoryBudget | None:
    return None if limits.memory_bytes is None else _budget_of_process(limits.memory_bytes)


@functools.cache
def _budget_of_process(limit: int) -> MemoryBudget:
    if not _STATM.exists():
        raise ConfigError("limits.memory works on Linux only")
    statm, page = os.open(_STATM, os.O_RDONLY), os.sysconf("SC_PAGE_SIZE")

    def measure() -> int:
        return int(os.pread(statm, 128, 0).split()[1]) * page

    if measure() + _LEAST_ROOM > limit:
        cause = f"the gateway uses {measure() / 2**20:.0f} MiB before its first call"
        raise ConfigError(f"limits.memory: {limit / 2**20:.0f} MiB is too little, since {cause}")
    return MemoryBudget(limit, measure)


def _return_free_memory() -> None:
    """glibc keeps what was freed, and the kernel would go on counting it."""
    import ctypes

    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)
