"""Logs on standard error: JSON, or readable text on a terminal."""

import asyncio
import atexit
import contextlib
import logging
import sys
from datetime import UTC, datetime
from typing import Any

import structlog

from gateway.config.settings import LogSettings
from gateway.wire import codec

# Lines are written together, because a system call for each would cost as much as making it.
_FLUSH_SECONDS = 0.02


class _JsonLines:
    """Turns structlog's events into lines of JSON, and writes them. Warnings and errors are written at once."""

    def __init__(self) -> None:
        self._lines: list[bytes] = []
        self._flushes_in: asyncio.AbstractEventLoop | None = None
        atexit.register(self._flush)

    def render(self, logger: Any, level: str, event: Any) -> bytes:
        if "exc_info" in event:
            event = structlog.processors.format_exc_info(logger, level, event)
        event["level"] = level
        event["timestamp"] = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        try:
            return codec.dumps(event)
        except TypeError:
            return codec.dumps({name: repr(value) for name, value in event.items()})

    def info(self, line: bytes) -> None:
        self._lines.append(line)
        if self._flushes_in is None or self._flushes_in.is_closed():
            try:
                self._flushes_in = asyncio.get_running_loop()
            except RuntimeError:
                self._flush()
            else:
                self._flushes_in.call_later(_FLUSH_SECONDS, self._flush)

    def error(self, line: bytes) -> None:
        self._lines.append(line)
        self._flush()

    debug = info
    warning = critical = error

    def _flush(self) -> None:
        lines, self._lines, self._flushes_in = self._lines, [], None
        if lines:
            with contextlib.suppress(OSError, ValueError):  # a closed log must not end a call
                sys.stderr.buffer.write(b"\n".join(lines) + b"\n")
                sys.stderr.buffer.flush()


def _escaped(logger: Any, level: str, event: Any) -> Any:
    """Text from a peer must not move the cursor or start a line of its own."""
    for name, value in event.items():
        if isinstance(value, str) and name != "exception" and not value.isprintable():
            event[name] = ascii(value)[1:-1]
    return event


def configure_logs(settings: LogSettings) -> None:
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[settings.level.upper()]),
        cache_logger_on_first_use=True,
    )
    if settings.format == "json" or (settings.format == "auto" and not sys.stderr.isatty()):
        lines = _JsonLines()
        structlog.configure(processors=[lines.render], logger_factory=lambda *names: lines)
        return
    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
        structlog.processors.format_exc_info,
        _escaped,
        structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False, pad_event_to=0),
    ]
    structlog.configure(processors=processors, logger_factory=structlog.WriteLoggerFactory(sys.stderr))
