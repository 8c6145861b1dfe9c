"""Server-sent events, as the WHATWG HTML standard defines them."""

from typing import NamedTuple

from gateway.wire.lines import TooLargeError

CONTENT_TYPE = "text/event-stream"
KEEP_ALIVE = b": keep-alive\n\n"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_DATA = b"data: "


class Event(NamedTuple):
    name: bytes
    data: bytes


def encode(data: bytes, event_id: str | None = None, name: bytes = b"message") -> bytes:
    """`data` must be one line."""
    if event_id is None:
        return b"event: %b\ndata: %b\n\n" % (name, data)
    return b"event: %b\nid: %b\ndata: %b\n\n" % (name, event_id.encode(), data)


class Parser:
    """Turns a stream's chunks, split anywhere, into events. An event with no data only moves `last_id`."""

    __slots__ = ("_after_cr", "_data", "_first", "_id", "_limit", "_line", "_name", "_size", "last_id", "retry")

    def __init__(self, limit: int) -> None:
        self.last_id: str | None = None
        self.retry: float | None = None
        self._limit = limit
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._size = 0
        self._name = b""
        self._id: str | None = None
        self._after_cr = False
        self._first = True

    @property
    def unfinished_bytes(self) -> int:
        return self._size

    def feed(self, chunk: bytes) -> list[Event]:
        if not chunk:
            return []
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        events: list[Event] = []
        start = 0
        while (end := chunk.find(b"\n", start)) >= 0:
            line = chunk[start:end]
            start = end + 1
            if self._line:
                self._size -= sum(map(len, self._line))
                parts, self._line = [*self._line, line], []
                if parts[0].startswith(_DATA):  # spares a long value a second copy
                    parts[0], self._first = parts[0][len(_DATA) :], False
                    self._add_data(b"".join(parts))
                    continue
                line = b"".join(parts)
            if self._first:
                self._first = False
                line = line.removeprefix(_BYTE_ORDER_MARK)
            if line:
                self._field(line)
            else:
                self._dispatch(events)
        if start < len(chunk):
            self._line.append(chunk[start:])
            self._size += len(chunk) - start
            if self._size > self._limit + len(_DATA):
                raise TooLargeError(self._limit)
        return events

    def _field(self, line: bytes) -> None:
        colon = line.find(b":")
        if colon < 0:
            name, value = line, b""
        else:
            name, value = line[:colon], line[colon + 1 + line.startswith(b" ", colon + 1) :]
        if name == b"data":
            self._add_data(value)
        elif name == b"event":
            self._name = value
        elif name == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace")
        elif name == b"retry" and value.isdigit() and len(value) < 10:
            self.retry = int(value) / 1000

    def _add_data(self, value: bytes) -> None:
        if self._size + len(value) > self._limit:
            raise TooLargeError(self._limit)
        self._size += len(value) + 1
        self._data.append(value)

    def _dispatch(self, events: list[Event]) -> None:
        if self._id is not None:
            self.last_id = self._id
        data = b"\n".join(self._data)
        if data:
            events.append(Event(self._name or b"message", data))
        self._data, self._name, self._size = [], b"", 0
