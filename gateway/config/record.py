"""Settings for recording calls."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from gateway.config.values import Count, Section, Size, Words

SECRET_KEYS = [
    "*password",
    "*passwd",
    "*passphrase",
    "*secret",
    "*secret_key",
    "*secret_access_key",
    "*api_key",
    "*private_key",
    "*access_token",
    "*refresh_token",
    "*auth_token",
    "*api_token",
    "*session_token",
    "id_token",
    "token",
    "*authorization",
    "*cookie",
    "credentials",
]


def _regular_expression(text: str) -> str:
    try:
        matches_nothing = re.compile(text).fullmatch("") is not None
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    if matches_nothing:
        raise ValueError("the expression matches the empty string, so it would match everywhere")
    return text


def _listed(value: object) -> object:
    """An expression may hold commas, so one string is one expression."""
    return [value] if isinstance(value, str) else value


class RecordSettings(Section):
    file: Path | None = Field(default=None, description="Appends each call's conversation to this file.")
    max_size: Size = Field(
        default=256 * 2**20, description="At this size the file becomes `FILE.1`, and a new one is begun."
    )
    max_files: Count = Field(default=5, description="Files that are kept, with the current one. The oldest is deleted.")
    redact_keys: Words = Field(
        default=SECRET_KEYS,
        description="Members whose values are not recorded (globs; case, `-` and `_` do not count). "
        "Setting it replaces the default list.",
    )
    redact_paths: Words = Field(
        default=[], description="More values that are not recorded, by path, such as `params.arguments.email`."
    )
    redact_patterns: Annotated[list[Annotated[str, AfterValidator(_regular_expression)]], BeforeValidator(_listed)] = (
        Field(default=[], description="Regular expressions. What they match in any string is not recorded.")
    )
