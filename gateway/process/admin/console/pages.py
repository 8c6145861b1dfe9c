"""Renders the console as plain HTML. It works without its script, and every value is escaped."""

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from importlib.resources import files

import jinja2
from aiohttp import web
from markupsafe import Markup

from gateway import __version__
from gateway.config.settings import Settings
from gateway.migration.shadow.tally import ShadowRow
from gateway.process.admin.console import ladder, overview
from gateway.process.admin.console.journal import Journal
from gateway.process.admin.console.selection import KINDS, CallFilter
from gateway.proxy.route import Route
from gateway_rules import is_modern

_MAX_WAITING_ROWS = 200
_MAX_SUGGESTIONS = 200
_CONTENT_TYPES = {"css": "text/css", "js": "text/javascript"}
# Controls, marks that reorder the text around them, and halves of characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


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
        self._templates.filters |= {"duration": duration, "era": _era, "utc": self._utc}
        self._templates.globals |= {"steps_of": ladder.steps_of, "rules_of": ladder.rules_of, "version": __version__}

    def overview(self, request: web.BaseRequest) -> web.Response:
        journal, wanted = self._journal, CallFilter.of_query(request.query)
        if wanted.show not in KINDS:
            return web.Response(status=400, text=f"show must be one of {', '.join(KINDS)}.\n")
        records, waiting = journal.records(), overview.waiting_rows(journal)
        matching = [row for row in waiting if wanted.matches_names(row.subject, row.call.client, row.call.caller)]
        return self._render(
            "overview.html",
            wanted,
            routes=overview.route_rows(self._settings, self._routes, journal),
            shadows=self._shadows(),
            clients=overview.client_rows(journal),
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
        response = self._render("call.html", CallFilter(live="live" in request.query and call is not None), call=call)
        response.set_status(404 if call is None else 200)
        return response

    def static_file(self, name: str) -> web.Response:
        text = (files(__package__) / "static" / name).read_text(encoding="utf-8")
        return web.Response(text=text, content_type=_CONTENT_TYPES[name.rpartition(".")[2]])

    def _render(self, template: str, wanted: CallFilter, **values: object) -> web.Response:
        values |= {"now": self._journal.clock.now(), "started": self._journal.started}
        text = self._templates.get_template(template).render(wanted=wanted, settings=self._settings.console, **values)
        return web.Response(text=text, content_type="text/html")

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
