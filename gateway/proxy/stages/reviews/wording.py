"""A case in words for a person, on the page and in the App."""

import re
from collections.abc import Mapping

from gateway.core.wire import codec
from gateway.proxy.stages.policy.confirm_text import spelled_out
from gateway.proxy.stages.reviews.status import Asked, CaseFacts, CaseStatus

_LONGEST_ARGUMENTS = 200_000
_LIKE_JSON = re.compile(r'|true|false|null|-?\d+(\.\d+)?|\[.*\]|\{.*\}|".*"')
_DECIDED = {"accept": "Accepted", "decline": "Declined", "cancel": "Cancelled"}


def visible(text: str) -> str:
    """Spells out the characters that are invisible or that reorder text, so that a person sees what they approve."""
    # The two joiners are part of ordinary Persian and Indic words, and of emoji.
    return spelled_out(text, keep="\n\t\u200c\u200d")


def question_text(asked: Asked) -> str:
    return asked.summary or str(asked.params.get("message") or "The server needs an answer.")


def _needs_quotes(text: str) -> bool:
    """Bare, it would hide its outer spaces, or pass for a number, a switch or a list."""
    has_outer_space = text != text.strip() and "\n" not in text.strip()  # a file's text stays readable
    return has_outer_space or _LIKE_JSON.fullmatch(text) is not None


def argument_rows(facts: CaseFacts) -> list[tuple[str, str]]:
    """Each argument's name and value. Nothing is left out in silence."""
    arguments = facts.arguments if isinstance(facts.arguments, Mapping) else {"arguments": facts.arguments}
    rows, room = [], _LONGEST_ARGUMENTS
    for name, value in arguments.items() if facts.arguments else ():
        text = value if isinstance(value, str) and not _needs_quotes(value) else codec.dumps_text(value)
        shown = max(room, 200)
        more = f"\n[… and {len(text) - shown:,} more characters, which are not shown]" if len(text) > shown else ""
        rows.append((visible(name), visible(text[:shown]) + more))
        room -= len(text)
    return rows


def time_left(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{round(seconds / length)} {unit}"
    return f"{max(0, int(seconds))} seconds"


def closing_words(status: CaseStatus) -> tuple[str, str]:
    """A heading and a sentence for a case that has no open question."""
    ending, decision = status.ending, status.decision
    interruption = ending and ending.interruption
    if interruption == "expired":
        return "This request has expired.", "Nobody answered in time, so the call was cancelled."
    if decision is None:
        return "This request was withdrawn.", "It needs no answer any more."
    heading = _DECIDED[decision.action] + (f" by {decision.approver}." if decision.approver else ".")
    if interruption is not None:
        return heading, "The call was interrupted afterwards, so its outcome is unknown."
    if status.link is not None:
        return heading, "The rest happens on the server's own page."
    if ending is None:
        return heading, "This question has been decided, and the call goes on."
    if decision.action == "accept" and (ending.is_error or ending.body.get("isError") is True):
        return heading, "This request has been decided, but the call then failed. Its error goes to the agent."
    return heading, "This request has been decided, and the call has ended. Its result goes to the agent."
