"""A case in the objects of the HITL Protocol 0.8."""

from datetime import UTC, datetime

from gateway.core.wire import jsonrpc
from gateway.core.wire.codec import Json
from gateway.proxy.stages.reviews.links import Links
from gateway.proxy.stages.reviews.status import Asked, CaseStatus

_LONGEST_PROMPT = 500


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def prompt_of(asked: Asked) -> str:
    """A server's own page is left out, because whoever has its address may be able to approve there."""
    message, url = str(asked.params.get("message", "")), asked.params.get("url")
    if isinstance(url, str) and url:
        message = message.replace(url, "[a link]")
    return message if len(message) <= _LONGEST_PROMPT else message[: _LONGEST_PROMPT - 1] + "…"


def hitl_object(status: CaseStatus, asked: Asked, links: Links) -> Json:
    has_fields = bool(jsonrpc.object_at(asked.params.get("requestedSchema"), "properties"))
    return {
        "spec_version": "0.8",
        "case_id": status.facts.id,
        "review_url": links.for_agent(status.facts),
        "poll_url": links.poll(status.facts.id),
        "type": "input" if has_fields else "confirmation",
        "prompt": prompt_of(asked),
        "default_action": "abort",
        "created_at": timestamp(status.facts.opened_at),
        "expires_at": timestamp(asked.expires_at),
    }


def poll_response(status: CaseStatus) -> Json:
    """It needs no credentials, so it holds neither the question, the answer's content nor the tool's result."""
    common: Json = {"case_id": status.facts.id, "created_at": timestamp(status.facts.opened_at)}
    ending, decision = status.ending, status.decision
    if status.for_person is not None:
        return common | {"status": "pending", "expires_at": timestamp(status.for_person.expires_at)}
    if ending is not None and ending.interruption == "expired":
        return common | {"status": "expired", "expired_at": timestamp(ending.at), "default_action": "abort"}
    if ending is None:
        return common | {"status": "in_progress"}
    if decision is None or ending.interruption is not None:
        return common | {"status": "cancelled", "cancelled_at": timestamp(ending.at)}
    action = "confirm" if decision.action == "accept" else "cancel"
    return common | {"status": "completed", "completed_at": timestamp(decision.at), "result": {"action": action}}
