"""A case in words for a person, on the page and in the App."""

import json
import unicodedata
from collections.abc import Mapping

from gateway.reviews.status import CaseFacts, CaseStatus
from gateway.wire import codec

_LONGEST_ARGUMENTS = 200_000
_DECIDED = {"accept": "Accepted", "decline": "Declined", "cancel": "Cancelled"}


def visible(text: str) -> str:
    """Spells out the characters that are invisible or that reorder text, so that a person sees what they approve."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(json.dumps(char)[1:-1] if _is_hidden(char) else char for char in text)


def _is_hidden(char: str) -> bool:
    # The two joiners are part of ordinary Persian and Indic words, and of emoji.
    return char not in "\n\t\u200c\u200d" and unicodedata.category(char) in ("Cc", "Cf", "Cs")


def argument_rows(facts: CaseFacts) -> list[tuple[str, str]]:
    """Each argument's name and value. Nothing is left out in silence."""
    arguments = facts.arguments if isinstance(facts.arguments, Mapping) else {"arguments": facts.arguments}
    rows, room = [], _LONGEST_ARGUMENTS
    for name, value in arguments.items() if facts.arguments else ():
        text = value if isinstance(value, str) and value else codec.dumps_text(value)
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
    if ending is not None:
        return heading, "This request is already decided, and the call has ended. Its result goes to the agent."
    return heading, "This question is already decided, and the server has the answer."
