"""The gateway's log. A line that is written during a call names the call, its caller and its upstream session."""

import logging
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol

import structlog


class Loggable(Protocol):
    """A call, as the log sees it."""

    def log_fields(self) -> dict[str, str]: ...


class _Subject:
    """While it is entered, lines name its call."""

    def __init__(self, call: Loggable) -> None:
        self.call: Loggable | None = call

    def __enter__(self) -> None:
        self._token = _subject.set(self)

    def __exit__(self, *error: object) -> None:
        # A connection that was opened meanwhile has a copy of the context, and must not keep the call.
        self.call = None
        _subject.reset(self._token)
        del self._token


_subject: ContextVar[_Subject | None] = ContextVar("subject", default=None)


def logging_about(call: Loggable) -> AbstractContextManager[None]:
    return _Subject(call)


class Log:
    """Give `about=call` where a line is written outside the call's own task, as in a timer or a stream's reader.

    Lines go to structlog if the command or the embedding program has set it up, else to the standard logger `gateway`.
    """

    def __init__(self) -> None:
        self._structured = structlog.get_logger()
        self._standard = structlog.wrap_logger(
            logging.getLogger("gateway"),
            [structlog.stdlib.filter_by_level, structlog.processors.format_exc_info, _as_text],
            structlog.stdlib.BoundLogger,
        )

    def debug(self, event: str, **fields: Any) -> None:
        self._write("debug", event, fields)

    def info(self, event: str, **fields: Any) -> None:
        self._write("info", event, fields)

    def warning(self, event: str, **fields: Any) -> None:
        self._write("warning", event, fields)

    def error(self, event: str, **fields: Any) -> None:
        self._write("error", event, fields)

    def _write(self, level: str, event: str, fields: dict[str, Any]) -> None:
        about = fields.pop("about", None)
        if about is None and (subject := _subject.get()) is not None:
            about = subject.call
        if about is not None:
            fields = about.log_fields() | fields
        getattr(self._structured if structlog.is_configured() else self._standard, level)(event, **fields)


def _as_text(logger: object, level: str, line: Any) -> str:
    return " ".join([line.pop("event"), *(f"{name}={value!r}" for name, value in line.items())])


log = Log()
