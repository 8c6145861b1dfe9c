"""An OTLP/HTTP receiver on loopback. It has its own thread, because closing the gateway blocks the event loop."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2


@dataclass
class Span:
    name: str
    kind: str
    trace: str
    id: str
    parent: str
    failed: bool
    attributes: dict
    resource: dict
    events: list
    links: list


def _attributes(holder):
    return {item.key: item.value.string_value for item in holder.attributes}


class Collector:
    def __init__(self):
        self.bodies, self.paths = [], []
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                collector.paths.append(self.path)
                collector.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def spans(self):
        return [
            Span(
                span.name,
                trace_pb2.Span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
                _attributes(span),
                _attributes(group.resource),
                [event.name for event in span.events],
                [link.span_id.hex() for link in span.links],
            )
            for body in list(self.bodies)
            for group in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def pair(self, name):
        """The SERVER and the CLIENT span of that name, once both have come."""
        found = {span.kind: span for span in self.spans() if span.name == name}
        return (found["SERVER"], found["CLIENT"]) if len(found) == 2 else None
