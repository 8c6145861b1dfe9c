"""Renders the console as plain HTML. It works without its script, and every value is escaped."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import PurePath
from typing import Any, Self
from urllib.parse import urlencode, urlsplit

import jinja2
from aiohttp import web
from markupsafe import Markup

from gateway import __version__
from gateway.config.settings import Settings
from gateway.core.wire import mcp
from gateway.migration.shadow.tally import ShadowRow
from gateway.process.admin.console import ladder
from gateway.process.admin.console.journal import Journal
from gateway.process.admin.console.records import LONGEST_NAME, CallRecord, ClientRow
from gateway.proxy.cutover.backend import Backend
from gateway.proxy.route import Route
from gateway.telemetry.redaction.scrubber import shown_url
from gateway_rules import is_modern

_TRANSPORTS = {"auto": "HTTP", "streamable-http": "Streamable HTTP", "sse": "HTTP+SSE", "stdio": "stdio"}

CALLS_PER_PAGE = 25
KINDS: dict[str, Callable[[CallRecord], bool]] = {
    "all": lambda call: True,
    "questions": lambda call: call.involves_questions,
    "failed": lambda call: call.ending is not None and call.ending.failed,
    "legacy": lambda call: not is_modern(call.client_revision),
}

_MAX_WAITING_ROWS = 200
_MAX_SUGGESTIONS = 200
_CONTENT_TYPES = {"css": "text/css", "js": "text/javascript"}
_SCRIPT = re.compile(r"[\w./-]+\.(py|[cm]?js|ts)")
# Controls, marks that reorder the text around them, and halves of characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(slots=True)
class ServerRow:
    address: str
    transport: str
    # The era in which the server is spoken to, for each era of client. None until it is known.
    for_modern: str | None
    for_legacy: str | None
    is_pinned: bool


@dataclass(slots=True)
class RouteRow:
    name: str
    path: str
    main: ServerRow
    candidate: ServerRow | None
    sessions: int
    calls: int
    legacy_calls: int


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


def _route_rows(settings: Settings, routes: Mapping[str, Route], journal: Journal) -> list[RouteRow]:
    calls: Counter[tuple[str, bool]] = Counter()
    for row in journal.traffic:
        calls[row.route, is_modern(row.revision)] += row.calls
    return [
        RouteRow(
            name,
            f"{settings.prefix_of(name)}/mcp",
            _server_row(route.pipeline.switch.main),
            _server_row(route.pipeline.switch.candidate) if route.pipeline.switch.candidate else None,
            sessions=len(route.endpoint.legacy.sessions),
            calls=calls[name, True] + calls[name, False],
            legacy_calls=calls[name, False],
        )
        for name, route in routes.items()
    ]


def _server_row(backend: Backend) -> ServerRow:
    upstream = backend.upstream
    eras = (upstream.known_era("modern"), upstream.known_era("legacy"))
    transport = upstream.legacy.dialer.transport
    if transport == "auto" and "modern" in eras:
        transport = "streamable-http"
    return ServerRow(_address_of(backend), _TRANSPORTS.get(transport, transport), *eras, upstream.pinned is not None)


def _address_of(backend: Backend) -> str:
    """A URL's user, path and query may hold a key, and so may a command's arguments, unless they name a script."""
    server = backend.upstream.target.settings.upstream
    if server.command:
        scripts = [word for word in server.command[1:2] if _SCRIPT.fullmatch(word)]
        return " ".join([PurePath(server.command[0]).name, *scripts])
    parts = urlsplit(shown_url(server.url or ""))
    return f"{parts.scheme}://{parts.netloc}"


def _client_rows(journal: Journal) -> list[ClientRow]:
    """Legacy clients first, because they are what holds a migration up."""
    return sorted(journal.traffic, key=lambda row: (is_modern(row.revision), row.is_others, -row.last_seen))


def _waiting_rows(journal: Journal) -> list[WaitingRow]:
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


@dataclass(slots=True, frozen=True)
class CallsPage:
    calls: list[CallRecord]
    # The addresses of the neighbouring pages, where there are any.
    newer: str | None
    older: str | None


@dataclass(slots=True, frozen=True)
class CallFilter:
    show: str = "all"
    tool: str = ""
    client: str = ""
    caller: str = ""
    # Only the calls with a lower number, or with 0 the newest.
    before: int = 0
    live: bool = False

    @classmethod
    def of_query(cls, query: Mapping[str, str]) -> Self:
        tool, client, caller = (query.get(name, "").strip()[:LONGEST_NAME] for name in ("tool", "client", "caller"))
        before = int(query["before"]) if re.fullmatch("[0-9]{1,18}", query.get("before", "")) else 0
        return cls(query.get("show", "all"), tool, client, caller, before, "live" in query)

    @property
    def has_names(self) -> bool:
        return bool(self.tool or self.client or self.caller)

    def link(self, **changes: Any) -> str:
        defaults = asdict(CallFilter())
        members = {name: value for name, value in asdict(replace(self, **changes)).items() if value != defaults[name]}
        query = urlencode(members | ({"live": 1} if "live" in members else {}), errors="replace")
        return f"/console?{query}" if query else "/console"

    def matches_names(self, tool: str | None, client: str | None, caller: str) -> bool:
        """Any part of a name will do, in any case."""
        pairs = ((self.tool, tool), (self.client, client), (self.caller, caller))
        return all(wanted.casefold() in (name or "").casefold() for wanted, name in pairs)

    def page(self, records: list[CallRecord], opened: Collection[str]) -> CallsPage:
        """The calls that are `opened` in the browser stay on the page, however many newer ones have come."""
        is_of_kind = KINDS[self.show]
        calls = [
            call
            for call in records
            if is_of_kind(call) and self.matches_names(call.name or call.method, call.client, call.caller)
        ]
        start = sum(call.number >= self.before for call in calls) if self.before else 0
        end = start + CALLS_PER_PAGE
        newer = older = None
        if start:
            newer = self.link(before=calls[start - CALLS_PER_PAGE - 1].number if start > CALLS_PER_PAGE else 0)
        if len(calls) > end:
            older = self.link(before=calls[end - 1].number)
        return CallsPage(calls[start:end] + [call for call in calls[end:] if call.id in opened], newer, older)


class ConsolePages:
    def __init__(
        self, settings: Settings, routes: Mapping[str, Route], journal: Journal, shadows: Callable[[], list[ShadowRow]]
    ) -> None:
        self._shadows = shadows
        self._settings = settings
        self._routes = routes
        self._journal = journal
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            finalize=_visible,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {"duration": duration, "era": _era, "utc": self._utc, "server": self._server_of}
        self._templates.globals |= {"steps_of": ladder.steps_of, "rules_of": ladder.rules_of, "version": __version__}

    def overview(self, request: web.BaseRequest) -> web.Response:
        journal, wanted = self._journal, CallFilter.of_query(request.query)
        if wanted.show not in KINDS:
            return web.Response(status=400, text=f"show must be one of {', '.join(KINDS)}.\n")
        records, waiting = journal.records(), _waiting_rows(journal)
        matching = [row for row in waiting if wanted.matches_names(row.subject, row.call.client, row.call.caller)]
        return self._render(
            "overview.html",
            wanted,
            routes=_route_rows(self._settings, self._routes, journal),
            clients=_client_rows(journal),
            waiting=matching[:_MAX_WAITING_ROWS],
            waiting_count=len(waiting),
            page=wanted.page(records, request.query.get("opened", "").split(",")),
            suggestions={
                "tool": _distinct(call.name for call in records),
                "client": _distinct(call.client for call in records),
                "caller": _distinct(call.caller for call in records),
            },
        )

    def call(self, request: web.BaseRequest) -> web.Response:
        call_id = request.query.get("id", "").strip()
        call = next((call for call in self._journal.records() if call.id == call_id), None)
        response = self._render("call.html", CallFilter(live="live" in request.query), call=call, call_id=call_id)
        response.set_status(404 if call is None else 200)
        return response

    def static_file(self, name: str) -> web.Response:
        text = (files(__package__) / "static" / name).read_text(encoding="utf-8")
        return web.Response(text=text, content_type=_CONTENT_TYPES[name.rpartition(".")[2]])

    def _render(self, template: str, wanted: CallFilter, **values: object) -> web.Response:
        shadows = self._shadows()
        findings = {each.call_id: each for row in shadows for kept in row.findings.values() for each in kept}
        values |= {"now": self._journal.clock.now(), "started": self._journal.started}
        values |= {"shadows": shadows, "findings": findings}
        text = self._templates.get_template(template).render(wanted=wanted, settings=self._settings.console, **values)
        return web.Response(text=text, content_type="text/html")

    def _server_of(self, call: CallRecord) -> str | None:
        """The address of the server that had a call in a cut-over, unless it has left the route since."""
        route = self._routes.get(call.route)
        backend = route and route.pipeline.switch.backends.get(call.server_id or "")
        return _address_of(backend) if backend else None

    def _utc(self, moment: float) -> str:
        clock = self._journal.clock
        return f"{datetime.fromtimestamp(clock.wall() - (clock.now() - moment), UTC):%Y-%m-%d %H:%M:%S}Z"


def _distinct(names: Iterable[str | None]) -> list[str]:
    return sorted({name for name in names if name})[:_MAX_SUGGESTIONS]


def _visible(value: object) -> object:
    if isinstance(value, str) and not isinstance(value, Markup):
        return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", value)
    return value


def _era(revision: str) -> str:
    return "modern" if is_modern(revision) else "legacy"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 24 else f"{hours // 24} d {hours % 24} h"
