"""Logs on standard error: JSON, or readable text on a terminal."""

import logging
import sys
from typing import Any

import structlog

from gateway.config.settings import LogSettings
from gateway.wire import codec


def _as_json(logger: Any, level: str, event: Any) -> bytes:
    try:
        return codec.dumps(event)
    except TypeError:
        return codec.dumps({name: repr(value) for name, value in event.items()})


def _escaped(logger: Any, level: str, event: Any) -> Any:
    """Text from a peer must not move the cursor or start a line of its own."""
    return {
        name: ascii(value)[1:-1]
        if isinstance(value, str) and name != "exception" and not value.isprintable()
        else value
        for name, value in event.items()
    }


def configure_logs(settings: LogSettings) -> None:
    is_text = settings.format == "text" or (settings.format == "auto" and sys.stderr.isatty())
    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if is_text else "iso", utc=not is_text),
        structlog.processors.format_exc_info,
    ]
    if is_text:
        processors += [
            _escaped,
            structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False, pad_event_to=0),
        ]
    else:
        processors.append(_as_json)
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[settings.level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr)
        if is_text
        else structlog.BytesLoggerFactory(sys.stderr.buffer),
        cache_logger_on_first_use=True,
    )
