"""Reads a recording one line at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from gateway.config.values import ConfigError
from gateway.migration.recording.conversation import MalformedLine, RecordedCall
from gateway.migration.recording.writer import CUT_OFF
from gateway.wire import codec

MAX_LINE_BYTES = 256 * 2**20
MAX_NESTING = 220
_MOST_NAMED = 20


@dataclass(slots=True, frozen=True)
class BadLine:
    """A line of a recording that cannot be read."""

    number: int
    cause: str
    # The writer was stopped in the middle of it, which loses that call and no other.
    is_cut_off: bool = False

    def __str__(self) -> str:
        return f"line {self.number} " + ("was cut off by a crash" if self.is_cut_off else f"is damaged: {self.cause}")


class Recording:
    """The calls of one route. Opening it reads the file once, so that damage is known before anything is sent.

    Lines that are appended afterwards are left out: the target may be a gateway that records to this very file.
    """

    def __init__(self, path: Path, route: str | None, default_route: str, *, skip_damaged: bool = False) -> None:
        self.path = path
        self.notes: list[str] = []
        self._last_line = 0
        routes: Counter[str] = Counter()
        damaged: list[str] = []
        bad_lines = 0
        for self._last_line, entry in _entries(path):
            if isinstance(entry, RecordedCall):
                routes[entry.route] += 1
                continue
            bad_lines += 1
            named = self.notes if entry.is_cut_off or skip_damaged else damaged
            if len(named) < _MOST_NAMED:
                named.append(f"{path}: {entry}")
        if damaged:
            raise ConfigError("\n".join([*damaged, "Repair or delete what is damaged, or give --skip-damaged."]))
        if bad_lines > len(self.notes):
            self.notes.append(f"{path}: {bad_lines - len(self.notes)} more lines could not be read")
        if not routes:
            raise ConfigError("\n".join([*self.notes, f"{path} holds no calls."]))
        self.route = route or (next(iter(routes)) if len(routes) == 1 else default_route)
        if self.route not in routes:
            names = ", ".join(map(repr, sorted(routes)[:_MOST_NAMED]))
            raise ConfigError(f"{path} holds the calls of {names}: choose one with --route")

    def __iter__(self) -> Iterator[tuple[int, RecordedCall]]:
        for number, entry in _entries(self.path):
            if number > self._last_line:
                return
            if isinstance(entry, RecordedCall) and entry.route == self.route:
                yield number, entry


def _entries(path: Path) -> Iterator[tuple[int, RecordedCall | BadLine]]:
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a regular file, and a recording is read more than once")
        with path.open("rb") as file:
            for number, line in enumerate(_lines(file), 1):
                if line is None:
                    yield number, BadLine(number, f"it is longer than {MAX_LINE_BYTES // 2**20} MiB")
                elif line.strip():
                    yield number, _parse(number, line)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _lines(file: BinaryIO) -> Iterator[bytes | None]:
    """None stands for a line that is too long."""
    while line := file.readline(MAX_LINE_BYTES):
        if len(line) < MAX_LINE_BYTES or line.endswith(b"\n"):
            yield line
            continue
        while line and not line.endswith(b"\n"):
            line = file.readline(2**20)
        yield None


def _parse(number: int, line: bytes) -> RecordedCall | BadLine:
    is_unfinished = not line.endswith(b"\n") or line.endswith(CUT_OFF + b"\n")
    try:
        value = codec.loads(line.rstrip().removesuffix(CUT_OFF))
        if codec.nests_deeper_than(MAX_NESTING, value):
            raise MalformedLine("it is nested too deeply")
        return RecordedCall.from_json(value)
    except codec.InvalidJsonError as error:
        return BadLine(number, f"it is not JSON ({error})", is_cut_off=is_unfinished and line.startswith(b"{"))
    except MalformedLine as error:
        return BadLine(number, str(error))
