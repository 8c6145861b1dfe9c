"""Appends lines to a recording from a thread of its own, so that a slow or failing disk holds up no call."""

import os
import queue
import stat
import threading
from pathlib import Path

from gateway.config.values import ConfigError
from gateway.exchange.log import log

# Ends a line that a crash or a full disk left unfinished, so that a reader can tell it from damage.
CUT_OFF = b" [cut off]"
MAX_BACKLOG_BYTES = 128 * 2**20
_OWNER_ONLY = 0o600
_CLOSE_SECONDS = 5.0


class Writer:
    """Owns the recording's file, and the thread that writes to it."""

    def __init__(self, path: Path) -> None:
        try:
            self._descriptor, self._is_mid_line = _open(path)
        except OSError as error:
            raise ConfigError(f"--record {path}: {error.strerror}") from None
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # Each of these counts has one thread that changes it.
        self._bytes_queued = self._bytes_taken = self._dropped = self._failed = 0
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    def append(self, line: bytes) -> None:
        backlog = self._bytes_queued - self._bytes_taken
        if backlog and backlog + len(line) > MAX_BACKLOG_BYTES:
            self._dropped += 1
            _warn(self._dropped, "the disk is too slow")
            return
        self._bytes_queued += len(line)
        self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _work(self) -> None:
        while (line := self._lines.get()) is not None:
            try:
                self._write(line)
            except OSError as error:
                self._failed += 1
                _warn(self._failed, error.strerror)
            self._bytes_taken += len(line)
        os.close(self._descriptor)

    def _write(self, line: bytes) -> None:
        # One write to a file opened for appending, so that gateways which share it do not mix their lines.
        rest = (CUT_OFF + b"\n" if self._is_mid_line else b"") + line + b"\n"
        while rest:
            written = os.write(self._descriptor, rest)
            self._is_mid_line = not rest[:written].endswith(b"\n")
            rest = rest[written:]


def _open(path: Path) -> tuple[int, bool]:
    """The descriptor, and whether the file ends in the middle of a line."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, _OWNER_ONLY)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return descriptor, False
        if stat.S_IMODE(status.st_mode) != _OWNER_ONLY:
            os.fchmod(descriptor, _OWNER_ONLY)
        return descriptor, status.st_size > 0 and os.pread(descriptor, 1, status.st_size - 1) != b"\n"
    except OSError:
        os.close(descriptor)
        raise


def _warn(lost: int, cause: str | None) -> None:
    if lost.bit_count() == 1:  # the 1st, 2nd, 4th and so on, so that a full disk does not flood the log too
        log.error("call_not_recorded", error=cause, lost=lost)
