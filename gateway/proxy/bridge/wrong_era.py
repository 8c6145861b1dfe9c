"""Recognises a tool that failed because it works only in its server's other era, and says what to change.

Such a tool has already run up to its question, so the call is never sent again.
"""

from dataclasses import dataclass

from gateway.core.exchange.call import Call, Era, EraChoice, Server
from gateway.core.exchange.faults import NotDelivered
from gateway.core.exchange.outcome import Outcome
from gateway.core.log import log
from gateway.telemetry.observer import loggable_name


@dataclass(slots=True, frozen=True)
class KnownFailure:
    # The era in which the call was sent.
    era: Era
    # An SDK gives these failures no error code of their own, so they are known by their words.
    words: tuple[str, ...]
    fix: str


_NO_BACK_CHANNEL = "has no back-channel for server-initiated requests"
_STATELESS_IN_CSHARP = "not supported in stateless mode."
_BY_FLAG = "start the gateway with --upstream-era"
_FAILURES = (
    KnownFailure(
        "modern",
        (
            _NO_BACK_CHANNEL,  # mcp 2.x
            "via server-initiated requests is unavailable on",  # FastMCP 4
            "Server-to-client requests are not available on protocol revision",  # TypeScript SDK 2.x
            "cannot be sent while serving a request on protocol version",  # Go
            _STATELESS_IN_CSHARP,
        ),
        "The server can ask its question only in the legacy era. Give this call the gateway rule `era: legacy`, "
        f"or {_BY_FLAG} prefer-legacy.",
    ),
    KnownFailure(
        "legacy",
        (_NO_BACK_CHANNEL, _STATELESS_IN_CSHARP, "stateless servers cannot make requests"),  # the last is Go's
        "The server cannot ask a question while it runs without sessions or replies in plain JSON. "
        "Turn off those options, which Python's SDK calls stateless_http and json_response.",
    ),
    KnownFailure(
        "legacy",
        (
            "Handler returned an invalid result",  # mcp 2.x
            "returned an InputRequiredResult to request",  # FastMCP 4
            "InputRequiredResult requires negotiated protocol version",  # Rust
            "and the client does not support MRTR",  # C#
        ),
        "If the server returned input_required, it can do that only in the modern era. Give this call the gateway "
        f"rule `era: modern`, or {_BY_FLAG} prefer-modern.",
    ),
)


def with_fix_named(call: Call, server: Server, failure: Outcome) -> Outcome:
    """Adds a sentence to a failure that is recognised. All that the server said stays."""
    said = _text_of(failure)
    for known in _FAILURES:
        if known.era == server.era and any(words in said for words in known.words):
            name = loggable_name(call.method, call.name or "")
            # The flag reaches only the main server.
            fix = known.fix.replace(_BY_FLAG, "set candidate.era to") if call.placement.is_on_candidate else known.fix
            log.warning("wrong_era", route=call.route, name=name, server_era=server.era, fix=fix)
            advice = f"mcp-era-gateway: {fix} The call was not sent again, and may have run in part."
            if failure.is_error:
                return Outcome(failure.body | {"message": f"{said} ({advice})"}, is_error=True)
            return Outcome(failure.body | {"content": [*failure.body["content"], {"type": "text", "text": advice}]})
    return failure


def with_pin_named(call: Call, setting: EraChoice, refusal: NotDelivered) -> NotDelivered:
    """A server may refuse a call only because the one era that a rule or a setting allows is not its own."""
    if (era := call.rules.era or setting) not in ("legacy", "modern") or refusal.reason == "session_lost":
        return refusal
    if call.rules.era is None:
        where = "candidate.era" if call.placement.is_on_candidate else "--upstream-era, upstream.era"
        advice = f"The server's era is pinned to {era} ({where}); `auto` would try the other."
    else:
        advice = f"The rule `era: {era}` allows this call no other era; `prefer-{era}` would."
    return NotDelivered(refusal.reason, f"{refusal.message} {advice}")


def _text_of(failure: Outcome) -> str:
    match failure.body:
        case {"message": str(message)} if failure.is_error:
            return message
        case {"content": [{"text": str(text)}, *_]}:
            return text
    return ""
