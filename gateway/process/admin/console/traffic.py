"""Calls by route, client name, version and revision, in a bounded number of rows."""

from collections.abc import Iterator
from dataclasses import dataclass

from gateway.core.exchange.call import Client
from gateway.process.admin.console.records import LONGEST_NAME


@dataclass(slots=True)
class ClientRow:
    route: str
    name: str | None
    version: str | None
    revision: str
    first_seen: float
    last_seen: float
    calls: int = 0
    # The sum of the rows that had to make room.
    is_others: bool = False


class Traffic:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._rows: dict[tuple[str, str | None, str | None, str], ClientRow] = {}
        self._others: dict[tuple[str, str], ClientRow] = {}

    def __iter__(self) -> Iterator[ClientRow]:
        yield from self._rows.values()
        yield from self._others.values()

    def count(self, route: str, client: Client, now: float) -> str | None:
        """Returns the client's name."""
        name = version = None
        if (info := client.info) is not None:
            name, version = info.get("name"), info.get("version")
            name = name[:LONGEST_NAME] if type(name) is str else None
            version = version[:LONGEST_NAME] if type(version) is str else None
        key = (route, name, version, client.revision)
        if (row := self._rows.get(key)) is None:
            if len(self._rows) >= self._limit:
                self._make_room()
            row = self._rows[key] = ClientRow(*key, now, now)
        row.calls += 1
        row.last_seen = now
        return name

    def _make_room(self) -> None:
        """Drops a quarter at once, so that a client with a new name for each call does not cause a sort for each."""
        for row in sorted(self._rows.values(), key=lambda row: row.last_seen)[: self._limit // 4 + 1]:
            del self._rows[row.route, row.name, row.version, row.revision]
            empty = ClientRow(row.route, None, None, row.revision, row.first_seen, row.last_seen, is_others=True)
            others = self._others.setdefault((row.route, row.revision), empty)
            others.calls += row.calls
            others.first_seen = min(others.first_seen, row.first_seen)
            others.last_seen = max(others.last_seen, row.last_seen)
