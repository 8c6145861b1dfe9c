"""Splits a byte stream at line feeds, in time linear in its length."""


class TooLargeError(ValueError):
    """A line, an event or a message is over its size limit."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"a message is larger than the limit of {limit} bytes (--max-message-bytes)")


class LineSplitter:
    """Gives each complete line without its ending. A line over the limit is dropped and reported as None, once."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._parts: list[bytes] = []
        self._size = 0

    @property
    def unfinished_bytes(self) -> int:
        """A line that is over the limit is not held."""
        return self._size if self._size <= self._limit else 0

    def feed(self, chunk: bytes) -> list[bytes | None]:
        lines: list[bytes | None] = []
        *endings, rest = chunk.split(b"\n")
        for ending in endings:
            self._add(ending, lines)
            if self._size <= self._limit:
                lines.append(b"".join(self._parts).removesuffix(b"\r"))
            self._parts, self._size = [], 0
        if rest:
            self._add(rest, lines)
        return lines

    def drop_line(self) -> None:
        """Passes over the rest of the unfinished line."""
        self._parts, self._size = [], self._limit + 1

    def flush(self) -> list[bytes | None]:
        """The last line of a stream that ended without a line feed."""
        return self.feed(b"\n") if self._size else []

    def _add(self, part: bytes, lines: list[bytes | None]) -> None:
        if self._size > self._limit:
            return
        self._size += len(part)
        if self._size > self._limit:
            self._parts = []
            lines.append(None)
        else:
            self._parts.append(part)
