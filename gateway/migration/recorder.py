"""`serve --record`."""

from functools import partial

from gateway.config.record import RecordSettings
from gateway.config.settings import Settings
from gateway.core.clock import Clock
from gateway.core.exchange.ports import Handler


class Recorder:
    """Gives each route the stage that records its calls.

    The gateway's own credentials are read from `whole`, to keep them out of the file should a server echo them.
    """

    def __init__(self, settings: RecordSettings, clock: Clock, whole: Settings) -> None:
        self._stage = None
        if settings.file is not None:
            from gateway.migration.recording.stage import RecordingStage

            self._stage = RecordingStage(settings.file, settings, clock, whole)

    def stage(self, inner: Handler) -> Handler:
        return inner if self._stage is None else partial(self._stage.record, inner)

    def close(self) -> None:
        if self._stage is not None:
            self._stage.close()
