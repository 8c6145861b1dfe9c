"""Follows a rule file and its Apps as they change."""

import stat
from collections.abc import Callable
from pathlib import Path

from gateway.config.values import ConfigError
from gateway.exchange.clock import Clock
from gateway.exchange.log import log
from gateway.policy.loading import load_rules
from gateway.policy.ruleset import LoadedRule

POLL_SECONDS = 2.0

Stamps = dict[Path, tuple[int, ...] | None]


def _stamp(path: Path) -> tuple[int, ...] | None:
    """What shows that a file changed. Links are followed each time, as Kubernetes updates a ConfigMap by one."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class RuleWatcher:
    """Reloads the rule file when it changes.

    The first load raises `ConfigError`. After that, a wrong file is logged and changes nothing.
    """

    def __init__(self, path: Path, clock: Clock, adopt: Callable[[list[LoadedRule]], None]) -> None:
        self._path = path
        self._clock = clock
        self._adopt = adopt
        self._read: Stamps = {}
        adopt(self._load())
        self._last_look = self._read
        self._timer = clock.call_later(POLL_SECONDS, self._look)

    def _load(self) -> list[LoadedRule]:
        read: Stamps = {}
        self._read = read
        return load_rules(self._path, before_reading=lambda path: read.setdefault(path, _stamp(path)))

    def _stamps(self) -> Stamps:
        return {path: _stamp(path) for path in self._read}

    def _look(self) -> None:
        self._timer = self._clock.call_later(POLL_SECONDS, self._look)
        before, self._last_look = self._last_look, self._stamps()
        # Half of a file that is still being written can be valid, and lack the rule that hides something.
        if self._last_look == self._read or self._last_look != before:
            return
        try:
            rules = self._load()
        except ConfigError as error:
            log.error("rules_rejected", problems=str(error).splitlines(), effect="the old rules stay in force")
            return
        if self._stamps() == self._read:
            self._adopt(rules)
            log.info("rules_reloaded", file=str(self._path), rules=len(rules))

    def close(self) -> None:
        self._timer.cancel()
