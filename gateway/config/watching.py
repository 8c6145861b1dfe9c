"""Follows a file, and the files that it names, as they change."""

import stat
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from gateway.config.settings import Settings
from gateway.config.values import ConfigError
from gateway.core.clock import Clock, Timer

T = TypeVar("T")

POLL_SECONDS = 2.0

Stamps = dict[Path, tuple[int, ...] | None]
# Whoever loads calls this for each file, before reading it.
BeforeReading = Callable[[Path], object]


def stamp(path: Path) -> tuple[int, ...] | None:
    """What shows that a file changed. Links are followed each time, as Kubernetes updates a ConfigMap by one."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileWatcher(Generic[T]):
    """Loads again when a file has changed. If `load` or `adopt` raises `ConfigError`, `reject` is told."""

    def __init__(
        self,
        clock: Clock,
        load: Callable[[BeforeReading], T],
        adopt: Callable[[T], object],
        reject: Callable[[ConfigError], object],
    ) -> None:
        # The files as they were when they were last read.
        self.read: Stamps = {}
        self.is_rejected = False
        self._clock = clock
        self._load = load
        self._adopt = adopt
        self._reject = reject
        self._last_look: Stamps = {}
        self._timer: Timer | None = None

    def load(self) -> T:
        self.read = {}
        return self._load(self.note_reading)

    def note_reading(self, path: Path) -> None:
        self.read.setdefault(path, stamp(path))

    def start(self) -> None:
        self._timer = self._clock.call_later(POLL_SECONDS, self._look)

    def _stamps(self) -> Stamps:
        return {path: stamp(path) for path in self.read}

    def _look(self) -> None:
        self.start()
        before, self._last_look = self._last_look, self._stamps()
        # Half of a file that is still being written can be valid, and lack the rule that hides something.
        if self._last_look != self.read and self._last_look == before:
            self.reload()

    def reload(self) -> None:
        try:
            loaded = self.load()
            if self._stamps() == self.read:
                self._adopt(loaded)
                self.is_rejected = False
        except ConfigError as error:
            self.is_rejected = True
            self._reject(error)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()


class SettingsSource:
    """`load` merges the file at `path` with the flags and variables. Make this before the first `load`."""

    def __init__(self, path: Path | None, load: Callable[[], Settings]) -> None:
        self.load = load
        # A pipe can be read only once, and reading it again might block.
        first = None if path is None else stamp(path)
        self.path = None if first is None else path
        self.first_read: Stamps = {} if self.path is None else {self.path: first}
