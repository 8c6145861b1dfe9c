"""Renders the console as plain HTML. It runs no script, and every value is escaped."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from importlib.resources import files

import jinja2
from aiohttp import web
from markupsafe import Markup

from gateway import __version__
from gateway.admin.console import ladder, overview
from gateway.admin.console.journal import Journal
from gateway.admin.console.records import Record
from gateway.config.settings import Settings
from gateway.route import Route
from gateway_rules import is_modern

CALLS_PER_PAGE = 25
_MAX_WAITING_ROWS = 200
_REFRESH_SECONDS = 5
_FILTERS: dict[str, Callable[[Record], bool]] = {
    "all": lambda call: True,
    "questions": lambda call: bool(
        call.questions or call.is_retry or (call.ending and call.ending.kind == "input_required")
    ),
    "failed": lambda call: call.ending is not None and call.ending.failed,
    "legacy": lambda call: not is_modern(call.client_revision),
}
# Controls, marks that reorder the text around them, and halves of characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Pages:
    def __init__(self, settings: Settings, routes: Mapping[str, Route], journal: Journal) -> None:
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
        journal, show, before = self._journal, request.query.get("show", "all"), _number(request, "before")
        if show not in _FILTERS:
            return web.Response(status=400, text=f"show must be one of {', '.join(_FILTERS)}.\n")
        calls = [call for call in journal.records() if (not before or call.number < before) and _FILTERS[show](call)]
        waiting = overview.waiting_rows(self._routes, journal)
        response = self._render(
            "overview.html",
            routes=overview.route_rows(self._settings, self._routes, journal),
            clients=overview.client_rows(journal),
            waiting=waiting[:_MAX_WAITING_ROWS],
            waiting_count=len(waiting),
            calls=calls[:CALLS_PER_PAGE],
            has_older=len(calls) > CALLS_PER_PAGE,
            show=show,
            is_live="live" in request.query,
        )
        if "live" in request.query:
            response.headers["Refresh"] = str(_REFRESH_SECONDS)
        return response

    def call(self, request: web.BaseRequest) -> web.Response:
        number = _number(request, "id")
        call = next((call for call in self._journal.records() if call.number == number), None)
        response = self._render("call.html", call=call)
        response.set_status(404 if call is None else 200)
        return response

    def stylesheet(self, request: web.BaseRequest) -> web.Response:
        text = (files(__package__) / "static" / "console.css").read_text(encoding="utf-8")
        return web.Response(text=text, content_type="text/css")

    def _render(self, template: str, **values: object) -> web.Response:
        now, started, payloads = self._journal.clock.now(), self._journal.started, self._settings.console.payloads
        text = self._templates.get_template(template).render(now=now, started=started, payloads=payloads, **values)
        return web.Response(text=text, content_type="text/html")

    def _utc(self, moment: float) -> str:
        clock = self._journal.clock
        return f"{datetime.fromtimestamp(clock.wall() - (clock.now() - moment), UTC):%Y-%m-%d %H:%M:%S}Z"


def _number(request: web.BaseRequest, name: str) -> int:
    text = request.query.get(name, "")
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else 0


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
