"""Reads a YAML or JSON file, and remembers the line of each value."""

import codecs
import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.config.values import ConfigError

Location = tuple[str | int, ...]


@dataclass
class Document:
    path: Path
    data: dict[str, Any]
    lines: dict[Location, int] = field(default_factory=dict)

    def place(self, location: Sequence[str | int]) -> str:
        """`FILE:LINE` of the value, or of the nearest one around it."""
        for length in range(len(location), 0, -1):
            if (line := self.lines.get(tuple(location[:length]))) is not None:
                return f"{self.path}:{line}"
        return str(self.path)


def read_document(path: Path) -> Document:
    # Imported here because a gateway that is started with flags alone never needs it.
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import DuplicateKeyError
    from ruamel.yaml.error import YAMLError

    text = _read_text(path)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    try:
        data = _plain(YAML(typ="safe", pure=True).load(text))
        root = YAML(typ="safe", pure=True).compose(text)
    except (YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or getattr(error, "reason", None) or "it is not valid YAML"
        if isinstance(error, DuplicateKeyError):
            cause = cause.partition(" with value")[0]  # the values may be secrets
        raise ConfigError(f"{path}{f':{mark.line + 1}' if mark else ''}: {cause}") from None
    if data is not None and not isinstance(data, dict):
        raise ConfigError(f"{path}:1: expected names with values at the top level")
    document = Document(path, data or {})
    _note_lines(root, (), document.lines)
    return document


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    try:
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None


def _plain(value: Any) -> Any:
    """An unquoted revision such as 2025-11-25 loads as a date."""
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.isoformat() if isinstance(value, datetime.date) else value


def _note_lines(node: Any, location: Location, lines: dict[Location, int]) -> None:
    if node is None or not isinstance(node.value, list):
        return
    for index, child in enumerate(node.value):
        start, value = child if isinstance(child, tuple) else (child, child)
        step = str(start.value) if isinstance(child, tuple) else index
        lines[(*location, step)] = start.start_mark.line + 1
        _note_lines(value, (*location, step), lines)
