"""The review page: a plain HTML form with no script. Only a POST from the page itself decides anything."""

import asyncio
import base64
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import parse_qs

import jinja2
from aiohttp import web
from markupsafe import Markup
from yarl import URL

from gateway.config.review import ReviewSettings
from gateway.core.clock import Clock
from gateway.core.exchange.faults import Fault, as_fault
from gateway.core.exchange.outcome import Decider, Outcome
from gateway.core.log import log
from gateway.core.wire import codec, mcp
from gateway.proxy.stages.reviews import wording
from gateway.proxy.stages.reviews.cases import Cases, is_key
from gateway.proxy.stages.reviews.forms import Form
from gateway.proxy.stages.reviews.links import PATH, SIGNED_IN, Links
from gateway.proxy.stages.reviews.results import poll_response, timestamp
from gateway.proxy.stages.reviews.status import CaseStatus, web_address

if TYPE_CHECKING:
    from gateway.proxy.stages.reviews.sign_in import SignIn

_TEMPLATES = Path(__file__).with_name("templates")
_MAX_FORM_BYTES = 8 * 2**20
_READ_SECONDS = 60
_SUBJECTS = {mcp.CALL_TOOL: "Tool", mcp.GET_PROMPT: "Prompt", mcp.READ_RESOURCE: "Resource"}
_WHERE_TO_ANSWER = {
    "browser": "It is answered in the tab that the gateway opened in your browser.",
    "webhook": "It is answered through the link that was sent to the approvers.",
    "link": "Part of the link is missing. Copy the whole of it.",
}

Entries = dict[str, list[str]]


@dataclass(slots=True)
class PageNotice(Exception):
    """Ends a request with a page that shows nothing of any case."""

    status: int
    heading: str
    text: str
    offers_other_account: bool = False


def _unknown() -> PageNotice:
    text = "Check that the link is whole. A review is forgotten some time after it ends, and when its gateway stops."
    return PageNotice(404, "This review is unknown.", text)


class ReviewPage:
    def __init__(
        self, settings: ReviewSettings, clock: Clock, cases: Cases, links: Callable[[], Links], sign_in: "SignIn | None"
    ) -> None:
        self._access = str(settings.access)
        self._clock = clock
        self._cases = cases
        self._links = links
        self._sign_in = sign_in
        style = (_TEMPLATES / "page.css").read_text(encoding="utf-8")
        templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        templates.filters["visible"] = wording.visible
        templates.filters["question_text"] = wording.question_text
        self._template = templates.get_template("page.html", globals={"style": Markup(style)})
        style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
        self._headers = {
            # No form-action, because browsers apply it to the redirect to the OpenID provider too.
            "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{style_hash}'; base-uri 'none'; "
            "frame-ancestors 'none'",
            "X-Frame-Options": "DENY",
            "X-Content-Type-Options": "nosniff",
            "X-Robots-Tag": "noindex",
            # With `no-referrer`, browsers would also leave the page's own origin out of its POST.
            "Referrer-Policy": "same-origin",
            "Cache-Control": "no-store",
        }

    async def __call__(self, request: web.BaseRequest) -> web.Response:
        try:
            response = await self._serve(request)
        except PageNotice as notice:
            response = self._render(notice.status, notice=notice)
        except Exception as error:
            fault = as_fault(error)
            log.warning("review_page_failed", reason=fault.reason, error=fault.message)
            response = self._render(503, notice=PageNotice(503, "That did not work.", fault.message))
        response.headers.update(self._headers)
        return response

    async def _serve(self, request: web.BaseRequest) -> web.Response:
        case_id, _, rest = request.path.removeprefix(PATH).partition("/")
        if request.method not in ("GET", "HEAD", "POST"):
            return web.Response(status=405, headers={"Allow": "GET, HEAD, POST"})
        if case_id == SIGNED_IN and self._sign_in is not None:
            return await self._sign_in.finish(request, self._links())
        entries = await self._entries_of(request) if request.method == "POST" else None
        status = await self._cases.holder_of(case_id).look(case_id)
        if rest == "status":
            document = {"error": "not_found"} if status is None else poll_response(status)
            return web.Response(
                body=codec.dumps(document), status=200 if status else 404, content_type="application/json"
            )
        if status is None or rest:
            raise _unknown()
        approver = None
        if self._sign_in is not None:
            account, as_another = self._sign_in.account_of(request, case_id), "account" in request.query
            if account is None or as_another:
                return await self._sign_in.start(case_id, self._links(), as_another=as_another)
            approver = account.name
            if not self._sign_in.may_answer(account, status.facts):
                log.warning("review_forbidden", route=status.facts.route, account=approver)
                text = f"You are signed in as {approver}, which is not among those who may answer it."
                raise PageNotice(403, "You may not answer this review.", text, offers_other_account=True)
        elif not is_key(request.query.get("key"), status.facts.page_key):
            raise PageNotice(403, "This link cannot answer the review.", _WHERE_TO_ANSWER[self._access])
        return self._show(status, approver) if entries is None else await self._decide(status, entries, approver)

    async def _entries_of(self, request: web.BaseRequest) -> Entries:
        own_origins = (None, str(URL(self._links().base).origin()), f"{request.scheme}://{request.host}")
        is_own_site = request.headers.get("Sec-Fetch-Site", "same-origin") in ("same-origin", "none")
        if not is_own_site or request.headers.get("Origin") not in own_origins:
            raise PageNotice(403, "Nothing was decided.", "The answer came from another site than the review's page.")
        body = bytearray()
        try:
            while chunk := await asyncio.wait_for(request.content.readany(), _READ_SECONDS):
                body += chunk
                if len(body) > _MAX_FORM_BYTES:
                    raise PageNotice(413, "Nothing was decided.", f"The answer is over {_MAX_FORM_BYTES >> 20} MiB.")
            return parse_qs(body.decode(errors="replace"), keep_blank_values=True, max_num_fields=100_000)
        except (TimeoutError, ValueError, web.RequestPayloadError):
            raise PageNotice(400, "Nothing was decided.", "The answer could not be read.") from None

    async def _decide(self, status: CaseStatus, entries: Entries, approver: str | None) -> web.Response:
        facts, asked = status.facts, status.for_person
        key, number, action = (entries.get(name, [""])[0] for name in ("key", "number", "action"))
        # A browser adds the sign-in's cookie to any request, but only the page knows the key.
        if (self._sign_in is not None and not is_key(key, facts.page_key)) or action not in mcp.ELICIT_ACTIONS:
            raise PageNotice(400, "Nothing was decided.", "Open the review's link, and use one of its buttons.")
        if asked is None or number != str(asked.number):
            return self._show_as_too_late(status, approver)
        form = Form(asked.params)
        content = form.read(lambda control: entries.get(control, []))
        if action == "accept" and (problems := form.problems(content)):
            return self._show(status, approver, 422, "Nothing was sent. Correct the marked fields.", entries, problems)
        answer = Outcome(form.answer(action, content), decided_by=Decider("approver", approver, self._access))
        holder = self._cases.holder_of(facts.id)
        try:
            status = await holder.answer(facts.id, asked.number, answer) or status
        except Fault as fault:
            status = await holder.look(facts.id) or status
            if fault.reason == "review_closed":
                return self._show_as_too_late(status, approver)
            return self._show(status, approver, 503, fault.message, entries if status.for_person == asked else None)
        if status.ending is not None:  # an agent that has its result may stop the gateway before a redirect arrives
            return self._show(status, approver)
        return web.Response(status=303, headers={"Location": self._links().for_person(facts)})

    def _show_as_too_late(self, status: CaseStatus, approver: str | None) -> web.Response:
        has_expired = status.ending is not None and status.ending.interruption == "expired"
        why = "it came too late" if has_expired or status.decision is None else "that question was already decided"
        return self._show(status, approver, 409, f"Your answer was not used, because {why}.")

    def _show(
        self,
        status: CaseStatus,
        approver: str | None,
        http_status: int = 200,
        alert: str | None = None,
        entries: Entries | None = None,
        problems: dict[str, str] | None = None,
    ) -> web.Response:
        facts, asked = status.shown_facts, status.for_person
        context = {
            "status": status,
            "subject": _SUBJECTS.get(facts.method, "Task"),
            "arguments": wording.argument_rows(facts),
            "approver": approver,
            "alert": alert,
        }
        if asked is None:
            return self._render(http_status, closing=wording.closing_words(status), **context)
        fields = Form(asked.params).fields
        if entries is None:
            entries = {item.control: item.default_entries() for item in fields}
        return self._render(
            http_status,
            asked=asked,
            message=wording.question_text(asked),
            address=web_address(asked),
            fields=fields,
            entries=entries,
            problems=problems or {},
            time_left=wording.time_left(asked.expires_at - self._clock.wall()),
            expires_at=timestamp(asked.expires_at),
            **context,
        )

    def _render(self, http_status: int, /, **context: object) -> web.Response:
        html = self._template.render(context).encode(errors="replace")
        return web.Response(body=html, status=http_status, content_type="text/html", charset="utf-8")
