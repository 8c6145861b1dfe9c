"""The review page as an MCP App, for hosts that have Apps and no forms."""

from gateway.core.exchange.call import Client
from gateway.core.exchange.outcome import Decider, Outcome
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json
from gateway.core.wire.jsonrpc import object_at
from gateway.proxy.stages.policy.apps import EXTENSION, MIME_TYPE, App
from gateway.proxy.stages.reviews.screens import Refusal, parse_entries, render, render_case, source_of, submit
from gateway.proxy.stages.reviews.status import CaseHolder, CaseStatus

_META_KEY = "mcp-era-gateway/review"


def load_app() -> App:
    parts = {"style": source_of("page.css"), "script": source_of("form.js", "app.js")}
    return App.of("review", render("page.html", title="Review", main="Waiting for the question…", is_app=True, **parts))


def shows_apps(client: Client) -> bool:
    types = object_at(object_at(client.capabilities, "extensions"), EXTENSION).get("mimeTypes")
    return isinstance(types, list) and MIME_TYPE in types


def with_apps_offered(description: Json) -> Json:
    capabilities = object_at(description, "capabilities")
    extensions: Json = {EXTENSION: {}} | object_at(capabilities, "extensions")
    return description | {"capabilities": {"resources": {}} | capabilities | {"extensions": extensions}}


def with_view(result: Json, status: CaseStatus, refusal: Refusal | None = None) -> Json:
    """Hosts give `_meta` to the App, so the right to answer travels only there."""
    view: Json = {"caseId": status.facts.id, "html": render_case(status, refusal)}
    if (asked := status.unanswered) is not None:
        view |= {"key": status.facts.app_key, "number": asked.number}
    return mcp.with_meta(result, _META_KEY, view)


def without_view(outcome: Outcome) -> Outcome:
    """A server's own result reaches the App too, and must not bring HTML that passes for the gateway's."""
    if _META_KEY not in object_at(outcome.body, "_meta"):
        return outcome
    return Outcome(mcp.with_meta(outcome.body, _META_KEY, {}), outcome.is_error)


async def answer_from_app(holder: CaseHolder, status: CaseStatus, arguments: Json) -> Outcome:
    """The App sends `entries`, as the page does. One that an older replica served sends an action and its content."""
    if isinstance(form := arguments.get("entries"), str):
        entries, content = parse_entries(form), None
    else:
        entries = {name: [str(arguments.get(name))] for name in ("number", "action")}
        content = object_at(arguments, "content")
    decider = Decider("approver", status.facts.caller_name, "app")
    status, refusal = await submit(holder, status, entries, decider, content)
    said = "The answer was passed on." if refusal is None else refusal.alert
    result = {"content": [{"type": "text", "text": said}], "isError": refusal is not None}
    return Outcome(with_view(result, status, refusal))
