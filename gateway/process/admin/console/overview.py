"""The tables of the console's page, read from the live gateway."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from urllib.parse import urlsplit

from gateway.config.settings import Settings
from gateway.core.wire import mcp
from gateway.process.admin.console.journal import Journal
from gateway.process.admin.console.records import CallRecord, ClientRow
from gateway.proxy.route import Route
from gateway.telemetry.redaction.scrubber import shown_url
from gateway_rules import is_modern

_TRANSPORTS = {"auto": "HTTP", "streamable-http": "Streamable HTTP", "sse": "HTTP+SSE", "stdio": "stdio"}


@dataclass(slots=True)
class RouteRow:
    name: str
    path: str
    server: str
    transport: str
    # The era in which the server is spoken to, for each era of client. None until it is known.
    for_modern: str | None
    for_legacy: str | None
    is_pinned: bool
    sessions: int
    calls: int
    legacy_calls: int
    candidate: str | None


@dataclass(slots=True)
class WaitingRow:
    since: float
    held_as: str
    questions: list[str]
    # A question outside any call has the record of its session's `initialize`.
    call: CallRecord

    @property
    def subject(self) -> str | None:
        return None if self.call.method == mcp.INITIALIZE else self.call.name or self.call.method


def route_rows(settings: Settings, routes: Mapping[str, Route], journal: Journal) -> list[RouteRow]:
    calls: Counter[tuple[str, bool]] = Counter()
    for row in journal.traffic:
        calls[row.route, is_modern(row.revision)] += row.calls
    rows = []
    for name, route in routes.items():
        upstream, configured = route.pipeline.upstream, route.settings.upstream
        candidate = route.settings.candidate
        eras = (upstream.known_era("modern"), upstream.known_era("legacy"))
        transport = upstream.legacy.dialer.transport
        if transport == "auto" and "modern" in eras:
            transport = "streamable-http"
        rows.append(
            RouteRow(
                name,
                f"{settings.prefix_of(name)}/mcp",
                _server_of(configured.url, configured.command),
                _TRANSPORTS.get(transport, transport),
                *eras,
                is_pinned=upstream.pinned is not None,
                sessions=len(route.endpoint.legacy.sessions),
                calls=calls[name, True] + calls[name, False],
                legacy_calls=calls[name, False],
                candidate=None if candidate is None else _server_of(candidate.url, candidate.command),
            )
        )
    return rows


def _server_of(url: str | None, command: list[str] | None) -> str:
    """A URL's user, path and query may hold a key, and so may a command's arguments."""
    if command:
        return PurePath(command[0]).name
    parts = urlsplit(shown_url(url or ""))
    return f"{parts.scheme}://{parts.netloc}"


def client_rows(journal: Journal) -> list[ClientRow]:
    """Legacy clients first, because they are what holds a migration up."""
    return sorted(journal.traffic, key=lambda row: (is_modern(row.revision), row.is_others, -row.last_seen))


def waiting_rows(journal: Journal) -> list[WaitingRow]:
    """The longest wait comes first."""
    return sorted(_waiting(journal), key=lambda row: (row.since, row.call.number))


def _waiting(journal: Journal) -> Iterator[WaitingRow]:
    for tap in (*journal.running, *journal.sessions):
        if questions := tap.open_questions.values():
            held_as = "task" if tap.is_task else "parked" if tap.call.session is None else "open request"
            held_as = "review" if any(asked.is_reviewed for asked in questions) else held_as
            since = min(asked.at for asked in questions)
            yield WaitingRow(since, held_as, [asked.method for asked in questions], tap.record)
        elif tap.at_url_since is not None:
            yield WaitingRow(tap.at_url_since, "at a URL", [mcp.ELICIT], tap.record)
    for retry in journal.relayed.waiting():
        yield WaitingRow(retry.since, "with the client", list(retry.questions.values()), retry.record)
