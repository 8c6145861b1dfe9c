"""Keeps the process within `limits.memory`.

It goes by what the process really uses, so everything counts: parked calls, sessions, tasks and buffers. As that
grows, large messages are first read one at a time, then copies of what was sent are dropped, then new work is refused.
Nothing under way is ever cancelled.
"""

import asyncio
import functools
import gc
import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Protocol
from weakref import WeakSet

from gateway.config.limits import LimitSettings
from gateway.config.values import ConfigError
from gateway.core.exchange.faults import LimitFault
from gateway.core.wire import codec, large_json

# Smaller messages never wait.
LARGE_BYTES = 128 * 1024
POLL_SECONDS = 0.02
WAIT_SECONDS = 60.0
# Shares of the room between what the idle process uses and the limit.
_IN_PARALLEL, _FOR_NEW_WORK, _AT_MOST = 0.5, 0.7, 0.92
# A message that has been read is still to be joined, parsed, encoded and framed.
_FURTHER_COPIES = 4
# Those copies are made, and show in the measurement, within this time.
_SETTLE_SECONDS = 0.05
# A message whose sender has paused for this long loses its turn.
_STALLED_SECONDS = 1.0
_MEASURE_SECONDS = 0.005
_CHORE_PAUSE_SECONDS, _CHORE_SHARE_OF_TIME = 0.1, 0.1
_LEAST_ROOM = 8 * 2**20
# What Python's objects for JSON cost, by the character that begins or separates them.
_PARSED_BYTES = {b"{": 100, b"[": 64, b":": 60, b",": 40}
_STATM = Path("/proc/self/statm")


class SpareCopies(Protocol):
    def drop_spare_copies(self) -> None:
        """Drops the large messages that were sent, and are kept only in case a client asks for them again."""


class _Chore:
    """Work that frees memory but holds up every call, so it may take only a small share of the time."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work
        self._due_at = 0.0

    def run_if_due(self) -> bool:
        if (began := monotonic()) < self._due_at:
            return False
        self._work()
        self._due_at = began + max(_CHORE_PAUSE_SECONDS, (monotonic() - began) / _CHORE_SHARE_OF_TIME)
        return True


class MemoryBudget:
    """`measure` gives the bytes that the process uses now."""

    def __init__(self, limit: int, measure: Callable[[], int]) -> None:
        self.limit = limit
        # Each adds itself when it keeps something large.
        self.spare_copies: WeakSet[SpareCopies] = WeakSet()
        self._measure = measure
        self._used = self._idle_use = measure()
        self._measured_at = 0.0
        # The collector goes by the number of objects, so a few failed calls can keep large messages for long.
        self._collection = _Chore(gc.collect)
        self._trim = _Chore(_return_free_memory)
        # The large messages that are being read, the first to begin first.
        self._reading: dict[MemoryTurn, None] = {}
        self._bytes_reading = self._bytes_settling = 0

    def _level(self, share: float) -> float:
        return self._idle_use + share * (self.limit - self._idle_use)

    def _fits(self, more: int, share: float) -> bool:
        now = monotonic()
        if more or now - self._measured_at >= _MEASURE_SECONDS:
            self._used, self._measured_at = self._measure(), now
        if self._used + more > self._level(share):
            is_short = share > _IN_PARALLEL and self.could_ever_fit(more)
            while is_short and self.spare_copies:
                self.spare_copies.pop().drop_spare_copies()
            has_collected = is_short and self._collection.run_if_due()
            if self._trim.run_if_due() or has_collected:
                self._used = self._measure()
        return self._used + more <= self._level(share)

    def check_new_work(self) -> None:
        if not self._fits(0, _FOR_NEW_WORK):
            raise self.exhausted(0)

    async def check_parsing(self, text: bytes) -> None:
        """A message of many small values takes far more than its length."""
        if len(text) > LARGE_BYTES:
            needed = len(text) + await large_json.in_steps(_size_of_values(text))
            if not self._fits(needed, _AT_MOST):
                raise self.exhausted(needed)

    async def encode(self, message: codec.Json) -> bytes:
        """Answers that come together send their calls' arguments again together, so a large message waits for room."""
        deadline = monotonic() + WAIT_SECONDS
        while (size := len(text := codec.dumps(message))) > LARGE_BYTES and not self._fits(size, _AT_MOST):
            del text
            await asyncio.sleep(POLL_SECONDS)
            while not self._fits(2 * size, _AT_MOST) and monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            if monotonic() >= deadline:
                raise self.exhausted(size)
        return text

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
        if first is turn:
            return self._fits(_FURTHER_COPIES * (turn.size + self._bytes_settling), _AT_MOST)
        # Each one that waits holds its buffers, and together they could leave the first no room.
        is_short = turn.can_be_sent_again and not self._fits(0, _FOR_NEW_WORK)
        if is_short and not self._fits(_FURTHER_COPIES * first.size, _AT_MOST):
            raise self.exhausted(0)
        return False

    def end_turn(self, turn: "MemoryTurn") -> None:
        del self._reading[turn]
        self._bytes_reading -= turn.size
        self._bytes_settling += turn.size
        asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self._settled, turn.size)

    def _settled(self, size: int) -> None:
        self._bytes_settling -= size


class MemoryTurn:
    """One reader's place among those of large messages. `end` it after each message."""

    def __init__(self, budget: MemoryBudget | None, *, can_be_sent_again: bool = False) -> None:
        self.can_be_sent_again = can_be_sent_again
        self.size = 0
        self.last_active = 0.0
        self._budget = budget
        self._waiting_since: float | None = None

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
    return None if (limit := limits.memory_bytes) is None else _budget_of_process(limit)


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


def _size_of_values(text: bytes) -> large_json.Steps[int]:
    size = 0
    for marks in large_json.outside_strings(text, b"".join(_PARSED_BYTES)):
        size += sum(marks.count(mark) * cost for mark, cost in _PARSED_BYTES.items())
        yield
    return size


def _return_free_memory() -> None:
    """glibc keeps what was freed, and the kernel would go on counting it."""
    import ctypes

    if (trim := getattr(ctypes.pythonapi, "malloc_trim", None)) is not None:
        trim(0)
