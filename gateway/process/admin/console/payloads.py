"""What the console shows of a call's payloads. It is loaded only when needed."""

import json

from gateway.config.settings import ConsoleSettings
from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json
from gateway.telemetry.redaction.scrubber import BoundedCopy, Scrubber
from gateway.telemetry.redaction.secrets import SHORTEST_ANSWER, Secrets, values_in

AFTER_ANSWER = "[not kept: it may repeat an answer]"
_CUT = "… [cut: console.max_payload_bytes]"
_LONGEST_ERROR = 2000


class CallPayloads:
    """What one call shows. A server's words after an answer are not kept at all, since no filter finds every echo."""

    def __init__(self, secrets: Secrets, settings: ConsoleSettings, call: Call) -> None:
        self._settings = settings
        self._secrets = secrets
        self._call = call
        self._left = settings.max_payload_bytes
        self._known = secrets.own
        self._is_answered = bool(call.retry) or call.method in mcp.TASK_METHODS
        # What the server must not be seen to repeat in an error.
        self._answers: list[object] = [call.retry, call.params.get("inputResponses")]
        self.request = self._text(call.params) if settings.payloads else None

    def note_answer(self, answer: Json) -> None:
        self._is_answered = True
        if self._settings.error_text:
            self._answers.append(answer)

    def of_server(self, value: Json) -> str | None:
        if not self._settings.payloads:
            return None
        return AFTER_ANSWER if self._is_answered else self._text(value)

    def error_text(self, outcome: Outcome) -> str | None:
        """Why the call failed, in the server's words. None if it did not, or if the words may not be kept."""
        if not outcome.failed or (self._is_answered and not self._settings.error_text):
            return None
        scrubber = self._scrubber().also(values_in(self._answers), SHORTEST_ANSWER)
        return scrubber.excerpt(outcome.failure_text, _LONGEST_ERROR, _CUT)

    def _text(self, value: Json) -> str | None:
        """Each payload takes at most half of what is left, so that a large request leaves room for its result."""
        if not value:
            return None
        limit = self._left // 2
        shown = BoundedCopy(self._scrubber(), limit, _CUT).of(value)
        data = json.dumps(shown, indent=2, ensure_ascii=False).encode(errors="backslashreplace")
        self._left -= min(limit, len(data))
        return data.decode() if len(data) <= limit else data[:limit].decode(errors="ignore") + _CUT

    def _scrubber(self) -> Scrubber:
        """It keeps the credentials that the call had earlier, since a retry may bring new ones."""
        self._known = self._known.also(self._secrets.of(self._call.route, self._call.caller).values)
        return self._known
