"""A case in words for a person, on the page and in the App."""

import re
import unicodedata
from collections.abc import Mapping

from markupsafe import Markup, escape

from gateway.core.wire import codec
from gateway.proxy.stages.policy.confirm_text import spelled_out
from gateway.proxy.stages.reviews.status import Asked, CaseStatus

_LONGEST_HEADING = 120
# What is nested deeper, or comes after this many members, is shown as JSON. It is still shown whole.
_DEEPEST_OUTLINE = 6
_MOST_OUTLINED = 2000
_LIKE_JSON = re.compile(r'|true|false|null|-?\d+(\.\d+)?|\[.*\]|\{.*\}|".*"')
_NOT_PLAIN = re.compile(r"[^\n\t -~]+")
_RIGHT_TO_LEFT = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]"
_RIGHT_TO_LEFT_WORDS = re.compile(f"{_RIGHT_TO_LEFT}+(?:[ \u200c\u200d]{_RIGHT_TO_LEFT}+)*")
_DECIDED = {"accept": "Accepted", "decline": "Declined", "cancel": "Cancelled"}

Outline = str | list[tuple[str, "Outline"]]


def visible(text: str) -> str:
    """Spells out the characters that are invisible or that reorder text, so that a person sees what they approve."""
    # The two joiners are part of ordinary Persian and Indic words, and of emoji.
    return _NOT_PLAIN.sub(lambda run: spelled_out(run[0], keep="\u200c\u200d"), text)


def as_code(text: str) -> Markup:
    """Isolates right-to-left words, which would otherwise take the digits and signs between them along."""
    return Markup(_RIGHT_TO_LEFT_WORDS.sub(r"<bdi>\g<0></bdi>", str(escape(visible(text)))))


def as_prose(text: str) -> Markup:
    """Text that starts in a right-to-left script is a sentence in that script. Any other may quote code."""
    first_letter = next((char for char in text if char.isalpha()), "a")
    return escape(visible(text)) if unicodedata.bidirectional(first_letter) in ("R", "AL") else as_code(text)


def question_text(asked: Asked) -> str:
    return asked.summary or str(asked.params.get("message") or "The server needs an answer.")


def heading_and_rest(asked: Asked) -> tuple[str, str]:
    text = question_text(asked).strip()
    first_line, _, rest = text.partition("\n")
    return (first_line, rest.strip("\n")) if len(first_line) <= _LONGEST_HEADING else ("Read this question", text)


def _needs_quotes(text: str) -> bool:
    """Bare, it would hide its outer spaces, or pass for a number, a switch or a list."""
    has_outer_space = text != text.strip() and "\n" not in text.strip()  # a file's text stays readable
    return has_outer_space or _LIKE_JSON.fullmatch(text) is not None


def outline(arguments: object) -> Outline:
    """Each value as text, or as the names and outlines of its members. Nothing is left out."""
    room = _MOST_OUTLINED

    def outline_of(value: object, depth: int) -> Outline:
        nonlocal room
        if isinstance(value, str) and not _needs_quotes(value):
            return value
        if not isinstance(value, list | Mapping) or not 0 < len(value) <= room or depth == _DEEPEST_OUTLINE:
            return codec.dumps_text(value)
        room -= len(value)
        if isinstance(value, Mapping):
            return [(name, outline_of(member, depth + 1)) for name, member in value.items()]
        return [(f"{position}.", outline_of(item, depth + 1)) for position, item in enumerate(value, 1)]

    return outline_of(arguments, 0)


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
    if interruption == "agent_gone":
        return "The agent has gone.", "Nothing more will run."
    if decision is None:
        return "This request was withdrawn.", "It needs no answer any more."
    if decision.question.number < status.last_asked:
        return "The last question was withdrawn.", "An earlier question was answered, but nobody answered the last."
    heading = _DECIDED[decision.action] + (f" by {decision.approver}." if decision.approver else ".")
    if status.for_person is not None:
        return "The answer is being sent.", "The server has not confirmed it yet."
    if decision.question.is_late and decision.action == "accept" and interruption is None:
        return heading, "The answer is kept, and the agent is told to send the call again."
    if interruption is not None:
        return heading, "The call was interrupted afterwards, so its outcome is unknown."
    if status.link is not None:
        return heading, "The rest happens on the server's own page."
    if ending is None:
        return heading, "This question has been decided, and the call goes on."
    if decision.action == "accept" and (ending.is_error or ending.body.get("isError") is True):
        return heading, "This request has been decided, but the call then failed. Its error goes to the agent."
    return heading, "This request has been decided, and the call has ended. Its result goes to the agent."
