"""Bounds the calls that are in flight on a route."""

from gateway.auth.identity import principal_of
from gateway.config.limits import LimitSettings
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.faults import LimitFault
from gateway.exchange.outcome import Outcome
from gateway.exchange.ports import Handler
from gateway.exchange.question import Channel

_LEAST_RESERVE = 100


class Admission:
    """The stage that refuses a call when its caller or its route has too many in flight."""

    def __init__(self, limits: LimitSettings, clock: Clock) -> None:
        self._most = limits.max_calls
        self._most_per_caller = limits.max_calls_per_caller
        self._in_flight = 0
        self._by_caller: dict[str, int] = {}

    def stage(self, inner: Handler) -> Handler:
        by_caller = self._by_caller

        async def admit(call: Call, channel: Channel) -> Outcome:
            if call.is_internal:
                return await inner(call, channel)
            owner = principal_of(call.caller.id if call.session is None else call.session.owner)
            own = by_caller.get(owner, 0)
            if own >= self._most_per_caller or self._in_flight >= self._most:
                self._check_reserve(call, own)
            by_caller[owner] = own + 1
            self._in_flight += 1
            try:
                return await inner(call, channel)
            finally:
                self._in_flight -= 1
                if left := by_caller[owner] - 1:
                    by_caller[owner] = left
                else:
                    del by_caller[owner]

        return admit

    def _check_reserve(self, call: Call, own: int) -> None:
        """Retries, notifications and task requests have extra room, so that work under way can finish at the limit."""
        carries_on = bool(call.retry) or call.is_notification or call.method.startswith("tasks/")

        def is_full(count: int, most: int) -> bool:
            return count >= most + (max(most, _LEAST_RESERVE) if carries_on else 0)

        if is_full(own, self._most_per_caller):
            cause = f"This caller has {own} calls in flight (limits.max_calls_per_caller). Try again later."
            raise LimitFault("call_limit", cause)
        if is_full(self._in_flight, self._most):
            cause = f"The gateway has {self._in_flight} calls in flight (limits.max_calls). Try again later."
            raise LimitFault("call_limit", cause, status=503)
