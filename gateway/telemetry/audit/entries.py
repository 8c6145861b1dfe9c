"""What a line of the audit log holds. The members are a stored format: add to them, but change none. No I/O.

Every line has all the members of a decision, so that a reader which knows only decisions can read any line.
"""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Decider, Outcome
from gateway.core.exchange.question import META_CANDIDATES
from gateway.core.wire import codec, jsonrpc, mcp
from gateway.core.wire.codec import Json, without_none
from gateway.telemetry.observer import loggable_name
from gateway.telemetry.redaction.scrubber import BoundedCopy, Scrubber, shown_url

VERSION = 1
# Roots are not a decision.
AUDITED_METHODS = (mcp.ELICIT, mcp.SAMPLE)
_LONGEST_NAME = 200
_LONGEST_MESSAGE = 4000
_LONGEST_ARGUMENTS = 1_000_000
_CUT = "… [cut]"


@dataclass(slots=True, frozen=True)
class AuditedCall:
    """The call that a question belongs to."""

    call_id: str
    method: str
    name: str | None
    arguments_digest: str | None
    # Without their secrets. They go only to the file.
    arguments: object = None

    @classmethod
    def of(cls, call: Call, scrubber: Scrubber | None) -> Self:
        """With no scrubber, the arguments are left out."""
        name = call.name and loggable_name(call.method, call.name)
        digest = shown = None
        if call.method in (mcp.CALL_TOOL, mcp.GET_PROMPT):
            arguments = codec.plain(call.params.get("arguments") or {})
            digest = "sha256:" + hashlib.sha256(codec.canonical(arguments)).hexdigest()
            shown = scrubber and BoundedCopy(scrubber, _LONGEST_ARGUMENTS, _CUT).of(arguments)
        return cls(call.id, call.method[:_LONGEST_NAME], name, digest, shown)

    def shortened(self) -> Self:
        """For a call that is one of thousands in memory, or that anybody can repeat at will."""
        return replace(self, arguments=BoundedCopy(Scrubber(names=()), _LONGEST_MESSAGE, _CUT).of(self.arguments))


def describe_question(method: str, params: Json, scrubber: Scrubber) -> Json:
    """A sampling request's messages are left out, because they hold whatever the server is working on."""
    described: Json = {"kind": "url" if params.get("mode") == "url" else "form"}
    if candidates := jsonrpc.object_at(jsonrpc.object_at(params, "_meta"), META_CANDIDATES):
        described["candidates"] = scrubber.texts(candidates)
    if method == mcp.SAMPLE:
        return described | {"kind": "sampling"}
    if isinstance(message := params.get("message"), str):
        message = scrubber.text(message)
        described["message"] = message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + "…"
    if isinstance(url := params.get("url"), str):
        described["url"] = scrubber.text(shown_url(url))[:_LONGEST_NAME]
    return described


def action_of_answer(answer: Outcome | None) -> str:
    if answer is None or answer.decided_by.kind == "expiry":
        return "unanswered"
    if answer.is_error:  # which is the only way to decline sampling
        return "decline" if answer.decided_by.kind == "rule" else "error"
    action = answer.body.get("action")
    return str(action) if action in mcp.ELICIT_ACTIONS else "answered"


def entry_of(call: Call, about: AuditedCall, question: Json | None, action: str, decider: Decider) -> Json:
    """`call` brought the answer. It is not the one that asked where each round is a call of its own."""
    client = (call.client.info or {}).get("name")
    decided_by = {"kind": decider.kind, "name": decider.name, "via": decider.via, "late": decider.is_late or None}
    return {
        "call_id": about.call_id,
        "route": call.route,
        "caller": call.caller.label,
        "caller_verified": call.caller.verified,
        "client": client[:_LONGEST_NAME] if isinstance(client, str) else None,
        "method": about.method,
        "name": about.name,
        "arguments_digest": about.arguments_digest,
        "question": question,
        "action": action,
        "decided_by": without_none(decided_by),
    }


def entry_of_rules(rules: Json, earlier: Json) -> Json:
    about_a_call = ("call_id", "route", "caller", "client", "method", "name", "arguments_digest", "question")
    changed = [label for label in earlier | rules if earlier.get(label) != rules.get(label)]
    entry = dict.fromkeys(about_a_call) | {"caller_verified": False, "action": "rules_changed"}
    return entry | {"decided_by": {"kind": "operator"}, "changed": changed, "rules": rules}


def listed_fields(answer: Outcome, fields: Collection[str]) -> Json | None:
    content = jsonrpc.object_at(answer.body, "content")
    return {name: content[name] for name in fields if name in content} or None


def line_of(entry: Json, wall_time: float) -> bytes:
    time = datetime.fromtimestamp(wall_time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return codec.dumps({"version": VERSION, "time": time, **entry})
