"""W3C trace context on its way from a request's `_meta` or headers to the server's. Needs the `otel` extra."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeGuard

from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanContext, get_current_span, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.core.exchange.call import Call
from gateway.core.wire import jsonrpc
from gateway.core.wire.codec import Json

_PARENT_KEYS = ("traceparent", "tracestate")
# Common servers refuse a request with a header line over 8 KB.
_LONGEST_HEADER = 8000
_w3c = TraceContextTextMapPropagator()


@dataclass(slots=True, frozen=True)
class TraceOrigin:
    """The span that a call continues, and others that its request names."""

    parent: Context
    links: list[Link]


def incoming(call: Call) -> TraceOrigin:
    """`_meta` names the parent, because one HTTP request may carry several calls. Headers that differ are linked."""
    in_meta, in_headers = _extract(jsonrpc.object_at(call.params, "_meta")), _extract(call.trace_headers or {})
    own, transport = _span_of(in_meta), _span_of(in_headers)
    if not own.is_valid:
        return TraceOrigin(in_headers, [])
    differs = transport.is_valid and (transport.trace_id, transport.span_id) != (own.trace_id, own.span_id)
    return TraceOrigin(in_meta, [Link(transport)] if differs else [])


def outgoing(call: Call, span: Span) -> tuple[Json, dict[str, str]]:
    """The parameters and the HTTP headers that make `span` the server's parent. Baggage crosses as it came."""
    carrier: dict[str, str] = {}
    _w3c.inject(carrier, set_span_in_context(span, Context()))
    meta = call.params.get("_meta", {})
    if not isinstance(meta, dict):  # the server is the judge of that
        return call.params, carrier
    baggage = meta.get("baggage", (call.trace_headers or {}).get("baggage"))
    if _fits_a_header(baggage):
        carrier["baggage"] = baggage
    others = {name: value for name, value in meta.items() if name not in _PARENT_KEYS}
    headers = {name: value for name, value in carrier.items() if _fits_a_header(value)}
    return {**call.params, "_meta": others | carrier}, headers


def _extract(carrier: Mapping[str, object]) -> Context:
    return _w3c.extract({key: carrier[key] for key in _PARENT_KEYS if _fits_a_header(carrier.get(key))}, Context())


def _span_of(context: Context) -> SpanContext:
    return get_current_span(context).get_span_context()


def _fits_a_header(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and len(value) <= _LONGEST_HEADER and value.isascii() and value.isprintable()
