"""Puts a changed configuration in force. Every check comes before the first change, so a wrong file changes nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gateway.config.changes import changed_settings, put_in_force, without_restart
from gateway.config.files import read_text
from gateway.config.settings import Settings
from gateway.config.values import ConfigError, HostPort
from gateway.config.watching import BeforeReading, FileWatcher, SettingsSource
from gateway.core.log import log
from gateway.migration.shadow.stage import Shadows
from gateway.process.route_table import RouteTable
from gateway.proxy.pipeline import Shared
from gateway.telemetry.metrics import Metrics


@dataclass(slots=True)
class _Reload:
    settings: Settings
    needing_restart: list[str]
    # Each makes one part follow the settings, once they are in force.
    steps: list[Callable[[], None]]


class Reloader:
    """For a gateway that serves HTTP at `address`. It calls `on_applied` when new settings are in force."""

    def __init__(
        self,
        source: SettingsSource,
        shared: Shared,
        table: RouteTable,
        shadows: Shadows,
        metrics: Metrics,
        address: HostPort,
        on_applied: Callable[[], None],
    ) -> None:
        self._source = source
        self._shared = shared
        self._table = table
        self._shadows = shadows
        self._address = address
        self._on_applied = on_applied
        self._applied, self._rejected = metrics.reloads.labels("applied"), metrics.reloads.labels("rejected")
        self._watcher = FileWatcher(shared.clock, self._prepare, self._apply, self._reject)
        self._watcher.read = source.first_read | shadows.first_read
        metrics.file_rejected.labels("config").set_function(lambda: self._watcher.is_rejected)
        shared.policy.expects_reloads = True
        if shared.settings.watch_config:
            self._watcher.start()

    def reload(self) -> None:
        self._watcher.reload()

    def _prepare(self, before_reading: BeforeReading) -> _Reload:
        assert self._source.path is not None
        before_reading(self._source.path)
        _refuse_empty(self._source.path)
        new, needing_restart = without_restart(self._shared.settings, self._source.load(), self._table.routes)
        if new.review.access is not None:
            from gateway.proxy.stages.reviews.checks import check_reviews  # loaded only when reviews are on

            check_reviews(new, self._address, new.public_base)
        steps = [
            self._shared.policy.prepare(new, before_reading),
            self._shadows.prepare(new, before_reading),
            self._table.prepare(new),
            self._on_applied,
        ]
        return _Reload(new, needing_restart, steps)

    def _apply(self, reload: _Reload) -> None:
        changed = list(changed_settings(self._shared.settings.model_dump(), reload.settings.model_dump()))
        self._shared.secrets.before_reload(reload.settings)
        put_in_force(self._shared.settings, reload.settings, self._table.routes)
        for step in reload.steps:
            step()
        self._applied.inc()
        log.info("config_reloaded", file=str(self._source.path), routes=list(reload.settings.routes), changed=changed)
        if reload.needing_restart:
            log.warning("restart_needed", settings=reload.needing_restart, effect="these keep their old values")

    def _reject(self, error: ConfigError) -> None:
        self._rejected.inc()
        log.error("config_rejected", problems=str(error).splitlines(), effect="the old configuration stays in force")

    def close(self) -> None:
        self._watcher.close()


def _refuse_empty(path: Path) -> None:
    """Its writer has probably failed. It would be valid where flags name the server, and undo every other setting."""
    if all(line.lstrip()[:1] in ("", "#") for line in read_text(path).splitlines()):
        raise ConfigError(f"{path}:1: the file is empty; for no settings, write `{{}}`")
