"""Settings for recording calls."""

from pathlib import Path

from pydantic import Field

from gateway.config.values import Section


class RecordSettings(Section):
    file: Path | None = Field(default=None, description="Appends each call's conversation to this file.")
