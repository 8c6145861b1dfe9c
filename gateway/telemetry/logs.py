"""Logs on standard error: JSON, or readable text on a terminal."""

import atexit
import functools
import logging
import sys
import time
from typing import Any

import structlog

from gateway.config.settings import LogSettings
from gateway.core.log import log
from gateway.core.wire import codec
from gateway.telemetry.log_writer import LogWriter

_STANDARD_ERROR = 2


class _LineLogger:
    """What structlog hands each rendered line to."""

    def __init__(self) -> None:
        # If the process began with no standard error, its number may belong to a socket by now.
        descriptor = None if sys.__stderr__ is None else _STANDARD_ERROR
        self._writer = LogWriter(descriptor, lambda count: log.warning("log_lines_dropped", count=count))
        atexit.register(self._writer.close)

    def info(self, line: bytes | str) -> None:
        self._writer.append(line if isinstance(line, bytes) else line.encode(errors="backslashreplace"))

    debug = warning = error = critical = info


class _LibraryLogs(logging.Handler):
    """Takes what asyncio and other libraries would write to standard error themselves, and so could block on."""

    def emit(self, record: logging.LogRecord) -> None:
        write = log.error if record.levelno >= logging.ERROR else log.warning
        write("library_message", library=record.name, text=self.format(record))


def _as_json(logger: Any, level: str, event: Any) -> bytes:
    if "exc_info" in event:
        event = structlog.processors.format_exc_info(logger, level, event)
    event["level"] = level
    milliseconds = time.time_ns() // 1_000_000
    event["timestamp"] = f"{_second_as_text(milliseconds // 1000)}.{milliseconds % 1000:03}Z"
    try:
        return codec.dumps(event)
    except TypeError:
        return codec.dumps({name: repr(value) for name, value in event.items()})


@functools.lru_cache(1)
def _second_as_text(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _escaped(logger: Any, level: str, event: Any) -> Any:
    """Text from a peer must not move the cursor or start a line of its own."""
    for name, value in event.items():
        if isinstance(value, str) and name != "exception" and not value.isprintable():
            event[name] = ascii(value)[1:-1]
    return event


@functools.cache
def _line_logger() -> _LineLogger:
    return _LineLogger()


def configure_logs(settings: LogSettings) -> None:
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    processors: list[Any] = [_as_json]
    if settings.format == "text" or (settings.format == "auto" and is_terminal):
        processors = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            structlog.processors.format_exc_info,
            _escaped,
            structlog.dev.ConsoleRenderer(colors=is_terminal, sort_keys=False, pad_event_to=0),
        ]
    lines = _line_logger()
    structlog.configure(
        processors=processors,
        logger_factory=lambda *names: lines,
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[settings.level.upper()]),
        cache_logger_on_first_use=True,
    )
    logging.lastResort = _LibraryLogs(logging.WARNING)
