"""Redacts and appends lines in a thread of its own, so that neither a large result nor a slow disk holds up a call."""

import queue
import threading

from gateway.core.log import log
from gateway.migration.recording.files import RotatingFile
from gateway.migration.recording.line_redactor import LineRedactor

MAX_BACKLOG_BYTES = 128 * 2**20
_CLOSE_SECONDS = 15.0


class Writer:
    """Owns the recording's file, and the thread that writes to it."""

    def __init__(self, file: RotatingFile, redactor: LineRedactor, max_backlog: int) -> None:
        self._max_backlog = max_backlog
        self._file = file
        self._redactor = redactor
        self._lines: queue.SimpleQueue[tuple[bytes, list[str]] | None] = queue.SimpleQueue()
        # Each of these counts has one thread that changes it.
        self._bytes_queued = self._bytes_taken = self._dropped = self._failed = 0
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    def append(self, line: bytes, credentials: list[str]) -> None:
        """The line is not redacted yet. `credentials` are those that its server was given."""
        backlog = self._bytes_queued - self._bytes_taken
        if backlog and backlog + len(line) > self._max_backlog:
            self._dropped += 1
            _warn(self._dropped, "calls come faster than they can be written")
            return
        self._bytes_queued += len(line)
        self._lines.put((line, credentials))

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            log.error("call_not_recorded", error="the gateway stopped first", lost=self._lines.qsize())

    def _work(self) -> None:
        while self._write_next():
            pass
        self._file.close()

    def _write_next(self) -> bool:
        if (entry := self._lines.get()) is None:
            return False
        try:
            self._file.write(self._redactor.redact(*entry))
        except Exception as error:  # the text of any but the system's errors may quote the call
            self._failed += 1
            _warn(self._failed, error.strerror if isinstance(error, OSError) else type(error).__name__)
        self._bytes_taken += len(entry[0])
        return True


def _warn(lost: int, cause: str | None) -> None:
    if lost.bit_count() == 1:  # the 1st, 2nd, 4th and so on, so that a full disk does not flood the log too
        log.error("call_not_recorded", error=cause, lost=lost)
