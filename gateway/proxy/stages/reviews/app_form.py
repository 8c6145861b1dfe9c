"""The form as an MCP App, for hosts that have Apps and no forms. It is `builtin:approval` with one more script."""

from pathlib import Path

from gateway.core.exchange.call import Client
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json
from gateway.core.wire.jsonrpc import object_at
from gateway.proxy.stages.policy.apps import BUILT_IN_APPS, EXTENSION, MIME_TYPE, App
from gateway.proxy.stages.reviews.status import CaseStatus
from gateway.proxy.stages.reviews.wording import argument_rows, closing_words, question_text, visible

_META_KEY = "mcp-era-gateway/review"


def load_app() -> App:
    script = (Path(__file__).with_name("templates") / "app.js").read_text(encoding="utf-8")
    html = BUILT_IN_APPS["approval"].read_text(encoding="utf-8")
    return App.of("review", html.replace("</body>", f"<script>\n{script}</script>\n</body>"))


def shows_apps(client: Client) -> bool:
    types = object_at(object_at(client.capabilities, "extensions"), EXTENSION).get("mimeTypes")
    return isinstance(types, list) and MIME_TYPE in types


def with_apps_offered(description: Json) -> Json:
    capabilities = object_at(description, "capabilities")
    extensions: Json = {EXTENSION: {}} | object_at(capabilities, "extensions")
    return description | {"capabilities": {"resources": {}} | capabilities | {"extensions": extensions}}


def with_view(result: Json, status: CaseStatus, problems: dict[str, str] | None = None) -> Json:
    """Hosts give `_meta` to the App and keep it from the model, so the right to answer travels only there."""
    facts, asked = status.shown_facts, status.for_person
    # A value's further lines are indented, so that none can pass for another argument.
    arguments = "\n".join(f"{name}: {value}".replace("\n", "\n  | ") for name, value in argument_rows(facts))
    view: Json = {"caseId": facts.id, "name": facts.name, "arguments": arguments, "link": status.link}
    if asked is None:
        view["closed"] = " ".join(closing_words(status))
    else:
        question = asked.params | {"message": visible(question_text(asked))}
        view |= {"key": facts.app_key, "number": asked.number, "question": question, "problems": problems or {}}
    return mcp.with_meta(result, _META_KEY, view)
