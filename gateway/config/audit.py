"""Settings for the audit log of approvals."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from gateway.config.values import Duration, Section, Words


class AuditSettings(Section):
    file: Path | None = Field(default=None, description="Appends a line of JSON to this file for each decision.")
    log: bool | None = Field(
        default=None, description="Writes each decision to the log. The default is to do so if there is a file."
    )
    required: bool = Field(default=False, description="An approval is delivered only after its line is on the disk.")
    timeout: Duration = Field(default=10, description="How long a required line may take to reach the disk.")
    fields: Words = Field(default=[], description="The names of form fields whose values go into the file.")

    @property
    def is_on(self) -> bool:
        return self.file is not None or self.log is True

    @model_validator(mode="after")
    def _has_a_file(self) -> Self:
        if self.file is None and (self.required or self.fields):
            raise ValueError(f"{'required' if self.required else 'fields'} needs a file: give --audit FILE")
        return self
