"""The optional limit on each caller's rate of requests."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gateway.auth.api_keys import principal_of
from gateway.config.limits import LimitSettings
from gateway.core.clock import Clock
from gateway.core.exchange.faults import Challenge, ExpiredToken, Fault
from gateway.core.exchange.reply import Endpoint, Incoming, Reply
from gateway.core.kept import drop_oldest
from gateway.core.wire import codec, jsonrpc, mcp
from gateway.proxy.listeners.outbox import Outbox

_MAX_CALLERS = 50_000
# Requests that carry on earlier work have their own allowance, this many times as large.
_FOLLOW_UP_FACTOR = 10


class Buckets:
    """A token bucket for each caller."""

    def __init__(self, rate: float, burst: int, clock: Clock) -> None:
        self._rate = rate
        self._burst = burst
        self._clock = clock
        # What each has left, and when that was. The longest unused comes first.
        self._levels: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def take(self, caller: str, cost: int) -> float:
        """Returns the seconds to wait, or 0. A batch may overdraw, since one above the burst could never pass."""
        now = self._clock.now()
        level, then = self._levels.pop(caller, (self._burst, now))
        level = min(self._burst, level + (now - then) * self._rate)
        self._levels[caller] = (level - cost if level >= 1 else level, now)
        drop_oldest(self._levels, keep=_MAX_CALLERS)
        return max(0, 1 - level) / self._rate


class FailedSignIns:
    """Limits wrong credentials by address. Many clients may share one, so right ones are never held against it."""

    def __init__(self, per_minute: int, clock: Clock) -> None:
        self._buckets = Buckets(per_minute / 60, per_minute, clock)

    def limited(self, refusal: Challenge, address: str) -> Fault:
        """A client with no token or an expired one must still get the 401 that makes it fetch one."""
        is_wrong = "invalid_token" in (refusal.headers or {}).get("WWW-Authenticate", "")
        if not is_wrong or isinstance(refusal, ExpiredToken) or not (wait := self._buckets.take(address, 1)):
            return refusal
        cause = "The credentials are wrong, as too many from this address have been (http.failed_sign_ins_per_minute)."
        return Fault("sign_in_limit", cause, status=429, headers={"Retry-After": str(math.ceil(wait))})


class RateLimited:
    """An endpoint in front of another. Answers and notifications, cancellations among them, always pass."""

    def __init__(
        self, inner: Endpoint, limits: LimitSettings, clock: Clock, on_refusal: Callable[[Fault], None]
    ) -> None:
        self._inner = inner
        self._on_refusal = on_refusal
        self._limits = limits
        self._clock = clock
        self._rate: float | None = None
        self._burst: int | None = None

    def _follow_limits(self, rate: float) -> None:
        if (rate, self._limits.request_burst) != (self._rate, self._burst):
            self._rate, self._burst = rate, self._limits.request_burst
            burst = self._burst or max(10, math.ceil(2 * rate))
            self._new = Buckets(rate, burst, self._clock)
            self._follow_ups = Buckets(rate * _FOLLOW_UP_FACTOR, burst * _FOLLOW_UP_FACTOR, self._clock)

    def handle(self, incoming: Incoming, reply: Reply) -> None:
        if self._limits.requests_per_second is None:
            self._inner.handle(incoming, reply)
            return
        self._follow_limits(self._limits.requests_per_second)
        message, caller = incoming.message, incoming.caller
        members = message if isinstance(message, list) else [message]
        requests = list(filter(_is_request, members)) if len(members) <= self._limits.max_batch else []
        if requests:
            buckets = self._follow_ups if _follows_up(message, incoming) else self._new
            if wait := buckets.take("" if caller.stranger else principal_of(caller.id), len(requests)):
                self._refuse(incoming, reply, requests, math.ceil(wait))
                return
        self._inner.handle(incoming, reply)

    def _refuse(self, incoming: Incoming, reply: Reply, requests: list[codec.Json], seconds: int) -> None:
        cause = f"More than {self._rate:g} requests a second (limits.requests_per_second). Try again in {seconds} s."
        self._on_refusal(fault := Fault("rate_limit", cause))
        errors = [jsonrpc.error(jsonrpc.id_of(request), fault.as_error()) for request in requests]
        is_batch = isinstance(incoming.message, list)
        if is_batch and (rest := [member for member in incoming.message if not _is_request(member)]):
            self._inner.handle(replace(incoming, message=rest), Outbox(0))
        # Legacy clients take any other status for a broken transport.
        is_legacy = incoming.session_id is not None or requests[0]["method"] == mcp.INITIALIZE
        body = codec.dumps(errors if is_batch else errors[0])
        reply.finish(body, 200 if is_legacy else 429, {"Retry-After": str(seconds)})


def _is_request(message: Any) -> bool:
    return isinstance(message, dict) and "id" in message and isinstance(message.get("method"), str)


def _follows_up(message: Any, incoming: Incoming) -> bool:
    if not isinstance(message, dict):
        return False
    params = jsonrpc.object_at(message, "params")
    return mcp.is_follow_up(message["method"], params, can_retry=incoming.session_id is None)
