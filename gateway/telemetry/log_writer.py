"""Writes the log from a thread of its own, so that a stalled, closed or full standard error holds up no call."""

import os
import select
import threading
import time
from collections.abc import Callable

MAX_WAITING_BYTES = 4 * 2**20
# Lines are written together, because a system call for each would cost as much as making it.
_BATCH_SECONDS = 0.02
_CLOSE_SECONDS = 1.0


class LogWriter:
    """Lines that cannot wait or cannot be written are dropped. `on_gap` is told how many, once writing works again."""

    # Of the whole process, which has one standard error.
    dropped_lines = 0

    def __init__(self, descriptor: int | None, on_gap: Callable[[int], None]) -> None:
        self._descriptor = descriptor
        self._on_gap = on_gap
        self._changed = threading.Condition()
        self._waiting: list[bytes] = []
        self._waiting_bytes = self._gap = 0
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="log", daemon=True)
        self._thread.start()

    def append(self, line: bytes) -> None:
        with self._changed:
            if self._waiting_bytes > MAX_WAITING_BYTES:
                self._count_dropped(1)
                return
            self._waiting.append(line)
            self._waiting_bytes += len(line)
            if len(self._waiting) == 1:
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join(_CLOSE_SECONDS)

    def _count_dropped(self, count: int) -> None:
        self._gap += count
        LogWriter.dropped_lines += count

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                lines, self._waiting, self._waiting_bytes = self._waiting, [], 0
            if not lines:
                return
            unwritten = self._write(b"\n".join(lines) + b"\n")
            with self._changed:
                self._count_dropped(unwritten.count(b"\n"))
                gap, self._gap = (0, self._gap) if unwritten else (self._gap, 0)
            if gap:
                self._on_gap(gap)
            if not self._is_closed:
                time.sleep(_BATCH_SECONDS)

    def _write(self, data: bytes) -> bytes:
        """Returns what could not be written. It goes past `sys.stderr`, whose lock a stalled write would hold."""
        rest = memoryview(data)
        while rest and self._descriptor is not None:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:  # a terminal or socket that is shared with standard input
                select.select([], [self._descriptor], [])
            except OSError:
                break
        return bytes(rest)
