"""Gives each notification to the recorded call that caused it."""

from collections.abc import Iterator
from contextlib import contextmanager

from gateway.core.clock import Clock
from gateway.core.exchange.call import Call, ClientSession
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json
from gateway.migration.recording.conversation import LIST_CHANGED, RecordedCall

# A change that is announced later than this after a call is not taken for that call's work.
_LATE_SECONDS = 1.0


class NotificationSorter:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._running: dict[ClientSession | str, list[RecordedCall]] = {}
        self._last_call_ended: dict[str, float] = {}
        # List changes come on streams of their own, and name no call. Each goes in the next line of its route.
        self._changes: dict[str, set[str]] = {}

    @contextmanager
    def running(self, call: Call, conversation: RecordedCall) -> Iterator[None]:
        keys: list[ClientSession | str] = [call.session] if call.session is not None else []
        if call.method == mcp.CALL_TOOL:
            keys.append(call.route)
        for key in keys:
            self._running.setdefault(key, []).append(conversation)
        try:
            yield
        finally:
            for key in keys:
                self._running[key].remove(conversation)
                if not self._running[key]:
                    del self._running[key]
            if call.method == mcp.CALL_TOOL:
                self._last_call_ended[call.route] = self._clock.now()

    def outside_a_call(self, opener: Call, method: str, params: Json) -> None:
        """`opener` is the `initialize` or the listen request whose stream it came on."""
        if method in LIST_CHANGED:
            ended = self._last_call_ended.get(opener.route)
            if opener.route in self._running or (ended is not None and self._clock.now() - ended < _LATE_SECONDS):
                self._changes.setdefault(opener.route, set()).add(method)
        elif method == mcp.LOG and opener.session is not None:
            candidates = self._running.get(opener.session, [])
            for conversation in candidates:
                if len(candidates) == 1:
                    conversation.notifications.add(method, params)
                else:
                    conversation.notifications.omitted += 1

    def add_changes_to(self, conversation: RecordedCall) -> None:
        for method in sorted(self._changes.pop(conversation.route, ())):
            conversation.notifications.add(method, {})
