"""Logs on standard error: JSON, or readable text on a terminal."""

import asyncio
import atexit
import contextlib
import logging
import sys
import time
from typing import Any

import structlog

from gateway.config.settings import LogSettings
from gateway.wire import codec

# Lines are written together, because a system call for each would cost as much as making it.
_FLUSH_SECONDS = 0.02


class _JsonLines:
    """structlog's last processor, and its logger."""

    def __init__(self) -> None:
        self._lines: list[bytes] = []
        self._flushes_in: asyncio.AbstractEventLoop | None = None
        self._millisecond = 0
        self._timestamp = ""
        atexit.register(self._flush)

    def render(self, logger: Any, level: str, event: Any) -> bytes:
        if "exc_info" in event:
            event = structlog.processors.format_exc_info(logger, level, event)
        if (millisecond := time.time_ns() // 1_000_000) != self._millisecond:
            second, rest = divmod(millisecond, 1000)
            same_second = second == self._millisecond // 1000
            start = self._timestamp[:-5] if same_second else time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
            self._millisecond, self._timestamp = millisecond, f"{start}.{rest:03}Z"
        event["level"], event["timestamp"] = level, self._timestamp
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
