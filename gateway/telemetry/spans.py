"""A SERVER span in and a CLIENT span out, with OpenTelemetry's MCP names. Needs the `otel` extra.

No span holds arguments, answers, state or an error's text, which may quote any of them.
"""

from collections.abc import Awaitable

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from gateway.core.exchange.call import Call
from gateway.core.exchange.outcome import Outcome, ending_of
from gateway.core.exchange.ports import Handler
from gateway.core.exchange.question import Channel, Question, WatchedChannel
from gateway.core.wire import mcp
from gateway.telemetry import trace_context
from gateway.telemetry.observer import loggable_name

_LONGEST_TEXT = 200
_NAME_ATTRIBUTES = {
    mcp.CALL_TOOL: "gen_ai.tool.name",
    mcp.GET_PROMPT: "gen_ai.prompt.name",
    mcp.READ_RESOURCE: "mcp.resource.uri",
}


class Spans:
    """The two stages that make a call's spans."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        # Each running call's SERVER span. A context variable would not do: a call's rounds run in several tasks.
        self._parents: dict[Call, Context] = {}

    def server_stage(self, inner: Handler) -> Handler:
        async def serve(call: Call, channel: Channel) -> Outcome:
            if call.is_internal or call.is_notification:
                return await inner(call, channel)
            origin, (name, attributes) = trace_context.incoming(call), _describe(call)
            attributes["mcp.protocol.version"] = _text(call.client.revision)
            span = self._tracer.start_span(name, origin.parent, SpanKind.SERVER, attributes, origin.links)
            self._parents[call] = set_span_in_context(span, Context())
            try:
                return await _record_outcome(span, call, inner(call, _SpanChannel(span, channel)))
            finally:
                del self._parents[call]
                span.end()

        return serve

    def client_stage(self, inner: Handler) -> Handler:
        async def send(call: Call, channel: Channel) -> Outcome:
            if (parent := self._parents.get(call)) is None:
                return await inner(call, channel)
            name, attributes = _describe(call)
            span = self._tracer.start_span(name, parent, SpanKind.CLIENT, attributes)
            params, headers = call.params, call.outgoing_headers
            call.params, added = trace_context.outgoing(call, span)
            call.outgoing_headers = {**(headers or {}), **added}
            try:
                return await _record_outcome(span, call, inner(call, channel))
            finally:
                call.params, call.outgoing_headers = params, headers
                if call.server is not None:
                    span.set_attribute("mcp.protocol.version", _text(call.server.revision))
                span.end()

        return send


class _SpanChannel(WatchedChannel):
    """Marks on the span how long each question waited."""

    def __init__(self, span: Span, channel: Channel) -> None:
        self._span = span
        super().__init__(channel)

    def on_question(self, question: Question) -> None:
        self._mark("question.asked", question)
        question.when_settled(lambda answer: self._mark(f"question.{'answered' if answer else 'withdrawn'}", question))

    def _mark(self, event: str, question: Question) -> None:
        if self._span.is_recording():  # the channel of `initialize` outlives its span
            self._span.add_event(event, {"mcp_gateway.question.kind": question.kind})


def _describe(call: Call) -> tuple[str, dict[str, str]]:
    name = _text(call.method)
    attributes = {"mcp.method.name": name, "mcp_gateway.route": call.route}
    if call.method == mcp.CALL_TOOL:
        attributes["gen_ai.operation.name"] = "execute_tool"
    if call.name is not None and call.method in _NAME_ATTRIBUTES:
        target = attributes[_NAME_ATTRIBUTES[call.method]] = _text(loggable_name(call.method, call.name))
        if call.method != mcp.READ_RESOURCE:  # URIs are too many to name spans by
            name = f"{name} {target}"
    return name if call.method in mcp.KNOWN_METHODS else "_OTHER", attributes


async def _record_outcome(span: Span, call: Call, running: Awaitable[Outcome]) -> Outcome:
    try:
        outcome = await running
    except BaseException as error:
        ending = ending_of(error, call.interruption)
        if ending.kind != "interrupted" or call.method != mcp.LISTEN:  # which has no other way to end
            _fail(span, ending.reason)
        raise
    if outcome.is_error:
        span.set_attribute("rpc.response.status_code", str(outcome.code))
    if outcome.failed:
        _fail(span, str(outcome.code) if outcome.is_error else "tool_error")
    return outcome


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _text(value: str) -> str:
    """One lone surrogate would keep a whole batch of spans from being encoded."""
    return value[:_LONGEST_TEXT].encode(errors="replace").decode()
