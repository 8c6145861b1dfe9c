"""Where a gateway's settings come from, so that it can read them again."""

from collections.abc import Callable
from pathlib import Path

from gateway.config.settings import Settings
from gateway.config.watching import Stamps, stamp


class SettingsSource:
    """`load` merges the file at `path` with the flags and variables. Make this before the first `load`."""

    def __init__(self, path: Path | None, load: Callable[[], Settings]) -> None:
        self.load = load
        # A pipe can be read only once, and reading it again might block.
        first = None if path is None else stamp(path)
        self.path = None if first is None else path
        self.first_read: Stamps = {} if self.path is None else {self.path: first}
