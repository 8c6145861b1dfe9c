"""The stage that notes each call. It is in every call's path, so it only appends a tuple; pages do the rest."""

import asyncio
import itertools
from collections import deque
from typing import TYPE_CHECKING, Any

from gateway.admin.console.records import LONGEST_NAME, OK, Ending, Record
from gateway.admin.console.tap import Tap
from gateway.admin.console.traffic import Traffic
from gateway.config.settings import Settings
from gateway.exchange.call import Call
from gateway.exchange.clock import Clock
from gateway.exchange.faults import Fault, LimitFault, NotDelivered, StateFault
from gateway.exchange.outcome import Outcome
from gateway.exchange.ports import Handler
from gateway.exchange.question import Channel
from gateway.telemetry.observer import loggable_name
from gateway.wire import jsonrpc, mcp

if TYPE_CHECKING:
    from gateway.admin.console.payloads import Payloads

_LONGEST_MESSAGE = 400
_INTERNAL_ERROR = Ending("fault", "internal_error")
# These quote a peer, who may in turn quote an answer or a credential.
_QUOTING_FAULTS = ("question_refused", "upstream_refused", "untranslatable")


class Journal:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.clock = clock
        self.started = clock.now()
        self.traffic = Traffic(settings.console.max_clients)
        self.running: dict[Call, Tap] = {}
        self.question_windows = {name: route.timeouts.question_window for name, route in settings.routes.items()}
        # Apart, so that a flood of plain calls does not push out the ones that people come to look for.
        self._plain: deque[tuple[Any, ...]] = deque(maxlen=settings.console.max_calls)
        self._asking: deque[tuple[Any, ...]] = deque(maxlen=settings.console.max_calls)
        self._failed: deque[tuple[Any, ...]] = deque(maxlen=settings.console.max_calls)
        self._numbers = itertools.count(1)
        self._payloads: Payloads | None = None
        if settings.console.payloads:
            from gateway.admin.console import payloads

            self._payloads = payloads.Payloads(settings, clock)

    def stage(self, inner: Handler) -> Handler:
        now, count, running, payloads = self.clock.now, self.traffic.count, self.running, self._payloads

        async def note(call: Call, channel: Channel) -> Outcome:
            if call.is_internal or call.is_notification:
                return await inner(call, channel)
            running[call] = tap = Tap()
            tap.journal = self
            tap.call = call
            tap.channel = channel
            tap.number = next(self._numbers)
            tap.started = started = now()
            tap.client = count(call.route, call.client, started)
            if call.method == mcp.CALL_TOOL and type(name := call.params.get("name")) is str:
                tap.name = name[:LONGEST_NAME]
            else:
                tap.name = None if (name := call.name) is None else loggable_name(call.method, name)
            ending = _INTERNAL_ERROR
            try:
                if payloads is not None:
                    tap.payloads = payloads.begin(call)
                outcome = await inner(call, tap)
                body = outcome.body
                if outcome.is_error or body.get("isError") is True or body.get("resultType", "complete") != "complete":
                    ending = _ending_of(outcome)
                else:
                    ending = OK
                if tap.payloads is not None:
                    tap.payloads.end(body)
                return outcome
            except asyncio.CancelledError:
                ending = Ending("interrupted", call.interruption or "cancelled")
                raise
            except Fault as fault:
                ending = _ending_of_fault(fault)
                raise
            finally:
                running.pop(call, None)
                tap.notice_task()
                tap.has_ended = True
                if tap.has_asked:
                    tap.let_go()
                    kept = self._asking
                elif ending is OK or ending.kind == "task":
                    kept = self._plain
                else:
                    kept = self._failed if ending.failed else self._asking
                kept.append(_fields(tap, now(), ending))

        return note

    def records(self) -> list[Record]:
        """Running and ended calls, the latest to start first."""
        running = (_fields(tap, None, None) for tap in self.running.values())
        everything = itertools.chain(running, self._plain, self._asking, self._failed)
        return sorted(map(Record._make, everything), key=lambda record: -record.number)


def _fields(tap: Tap, ended: float | None, ending: Ending | None) -> tuple[Any, ...]:
    """In the order of `Record`."""
    call, payloads = tap.call, tap.payloads
    return (
        tap.number,
        call.route,
        call.method[:LONGEST_NAME],
        tap.name,
        tap.client,
        call.client.revision,
        None if call.server is None else call.server.revision,
        bool(call.retry),
        tap.started,
        ended,
        ending,
        tap.events,
        call.rules_fired,
        call.operator_rules,
        payloads and payloads.request,
        payloads and payloads.ending,
    )


def _ending_of(outcome: Outcome) -> Ending:
    if outcome.is_error:
        return Ending("error", str(outcome.code)[:LONGEST_NAME])
    if outcome.needs_input:
        requests = jsonrpc.object_at(outcome.body, "inputRequests").values()
        methods = [request.get("method") for request in requests if isinstance(request, dict)]
        return Ending("input_required", ", ".join(method for method in mcp.QUESTION_KINDS if method in methods))
    if outcome.failed:
        return Ending("tool_error")
    return Ending("task") if outcome.body.get("resultType") == "task" else OK


def _ending_of_fault(fault: Fault) -> Ending:
    message = "" if fault.reason in _QUOTING_FAULTS else fault.message[:_LONGEST_MESSAGE]
    is_unsent = isinstance(fault, NotDelivered | LimitFault | StateFault)
    return Ending("unsent" if is_unsent else "fault", fault.reason, message)
