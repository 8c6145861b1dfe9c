"""Appends to the audit file from a thread of its own, so that a slow or failing disk never blocks the event loop."""

import os
import queue
import stat
import threading
from concurrent.futures import Future
from pathlib import Path

from gateway.config.values import ConfigError

MAX_WAITING_LINES = 10_000
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT
_OWNER_ONLY = 0o600
_CLOSE_SECONDS = 5.0


class AuditFile:
    """The file is opened for each batch of lines, so that it can be rotated without a signal."""

    def __init__(self, path: Path) -> None:
        try:
            os.close(os.open(path, _FLAGS | os.O_NONBLOCK, _OWNER_ONLY))
        except OSError as error:
            raise ConfigError(f"--audit {path}: {error.strerror}") from None
        self._path = path
        self._waiting: queue.SimpleQueue[tuple[bytes, Future[None]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="audit", daemon=True)
        self._thread.start()

    def append(self, line: bytes) -> Future[None]:
        """The future is done when the line is on the disk, and has an `OSError` if it could not be written."""
        written: Future[None] = Future()
        if self._waiting.qsize() >= MAX_WAITING_LINES:
            written.set_exception(OSError(f"{MAX_WAITING_LINES} lines are already waiting for the disk"))
        else:
            self._waiting.put((line, written))
        return written

    def close(self) -> None:
        """Blocks for a few seconds at most."""
        self._waiting.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _work(self) -> None:
        while True:
            taken = [self._waiting.get(), *(self._waiting.get() for _ in range(self._waiting.qsize()))]
            if batch := [item for item in taken if item is not None]:
                self._write_batch(batch)
            if None in taken:
                return

    def _write_batch(self, batch: list[tuple[bytes, Future[None]]]) -> None:
        try:
            self._write(b"".join(line + b"\n" for line, _ in batch))
        except OSError as error:
            for _, written in batch:
                written.set_exception(error)
        else:
            for _, written in batch:
                written.set_result(None)

    def _write(self, lines: bytes) -> None:
        descriptor = os.open(self._path, _FLAGS, _OWNER_ONLY)
        try:
            status = os.fstat(descriptor)
            is_regular = stat.S_ISREG(status.st_mode)
            if is_regular and status.st_size and self._ends_mid_line(status.st_size):
                lines = b"\n" + lines
            # One write to a file opened for appending, so that gateways which share it do not mix their lines.
            while lines:
                lines = lines[os.write(descriptor, lines) :]
            if is_regular:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def _ends_mid_line(self, size: int) -> bool:
        """A crash or a full disk may have cut the last line off, and the next must not be glued to it."""
        try:
            with self._path.open("rb") as file:
                return os.pread(file.fileno(), 1, size - 1) not in (b"\n", b"")
        except OSError:  # the gateway may be allowed to write the file and not to read it
            return False
