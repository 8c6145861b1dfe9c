"""The tables of the console's page, read from the live gateway."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from urllib.parse import urlsplit

from gateway.admin.console.journal import Journal
from gateway.admin.console.records import LONGEST_NAME
from gateway.admin.console.tap import LOOSE_QUESTIONS, Tap
from gateway.admin.console.traffic import Row
from gateway.config.settings import Settings
from gateway.downstream.modern.call import ModernCall
from gateway.route import Route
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


@dataclass(slots=True)
class Waiting:
    since: float
    route: str
    state: str
    client: str | None
    revision: str
    questions: list[str]
    # Of the call, if the questions belong to one.
    number: int | None = None
    subject: str | None = None


def route_rows(settings: Settings, routes: Mapping[str, Route], journal: Journal) -> list[RouteRow]:
    calls: Counter[tuple[str, bool]] = Counter()
    for row in journal.traffic:
        calls[row.route, is_modern(row.revision)] += row.calls
    rows = []
    for name, route in routes.items():
        upstream, configured = route.pipeline.upstream, route.settings.upstream
        pinned = None if configured.era == "auto" else configured.era
        eras = (pinned or upstream.verdicts.get("modern"), pinned or upstream.verdicts.get("legacy"))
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
                is_pinned=pinned is not None,
                sessions=len(route.endpoint.legacy.sessions),
                calls=calls[name, True] + calls[name, False],
                legacy_calls=calls[name, False],
            )
        )
    return rows


def _server_of(url: str | None, command: list[str] | None) -> str:
    """A URL's user, path and query may hold a key, and so may a command's arguments."""
    if command:
        return PurePath(command[0]).name
    parts = urlsplit(url or "")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def client_rows(journal: Journal) -> list[Row]:
    """Legacy clients first, because they are what holds a migration up."""
    return sorted(journal.traffic, key=lambda row: (is_modern(row.revision), row.is_others, -row.last_seen))


def waiting_rows(routes: Mapping[str, Route], journal: Journal) -> list[Waiting]:
    """The longest wait first."""
    return sorted(_waiting(routes, journal), key=lambda row: row.since)


def _waiting(routes: Mapping[str, Route], journal: Journal) -> Iterator[Waiting]:
    for name, route in routes.items():
        lot = route.endpoint.modern.calls
        for call_id, (_, since) in lot.parked.items():
            if isinstance(running := lot.find(call_id), ModernCall) and (tap := journal.running.get(running.call)):
                yield _of_call(tap, "parked", since)
        for session in route.endpoint.legacy.sessions.values():
            client = session.state.client
            for question, since in session.state.attachments.get(LOOSE_QUESTIONS, {}).items():
                called = (client.info or {}).get("name")
                called = called[:LONGEST_NAME] if isinstance(called, str) else None
                yield Waiting(since, name, "open request", called, client.revision, [question.method[:LONGEST_NAME]])
    for tap in journal.running.values():
        if tap.open and (tap.is_task or tap.call.session is not None):
            since = min(asked.at for asked in tap.open.values())
            yield _of_call(tap, "task" if tap.is_task else "open request", since)


def _of_call(tap: Tap, state: str, since: float) -> Waiting:
    call, questions = tap.call, [asked.method for asked in tap.open.values()]
    subject = tap.name or call.method[:LONGEST_NAME]
    return Waiting(since, call.route, state, tap.client, call.client.revision, questions, tap.number, subject)
