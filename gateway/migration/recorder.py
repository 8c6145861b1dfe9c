"""`serve --record`."""

from functools import partial

from gateway.config.settings import Settings
from gateway.core.clock import Clock
from gateway.core.exchange.ports import Handler
from gateway.telemetry.redaction.secrets import Secrets


class Recorder:
    """Gives each route the stage that records its calls."""

    def __init__(self, settings: Settings, clock: Clock, secrets: Secrets) -> None:
        self._stage = None
        if settings.record.file is not None:
            from gateway.migration.recording.stage import RecordingStage

            self._stage = RecordingStage(settings.record.file, settings, clock, secrets)

    def stage(self, inner: Handler) -> Handler:
        return inner if self._stage is None else partial(self._stage.record, inner)

    def close(self) -> None:
        if self._stage is not None:
            self._stage.close()
