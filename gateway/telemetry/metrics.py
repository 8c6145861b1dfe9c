"""The metrics. Every label that a client chooses is bounded."""

import asyncio
from collections.abc import Collection, Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from gateway import __version__
from gateway.telemetry.logs import LogWriter

_CALL_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_WAIT_BUCKETS = (0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
_CALL_LABELS = ("route", "mcp_method_name", "client_era", "server_era", "outcome")


def _count_tasks(loop: asyncio.AbstractEventLoop) -> int:
    return len(asyncio.all_tasks(loop))


class _DroppedLogLines(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        meaning = "Log lines that standard error did not take."
        yield CounterMetricFamily("mcp_gateway_dropped_log_lines", meaning, LogWriter.dropped_lines)


class Metrics:
    """One gateway's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"mcp_gateway_{name}", meaning, ("route", *labels), registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"mcp_gateway_{name}", meaning, ("route", *labels), registry=registry)

        build = Gauge("mcp_gateway_build_info", "The gateway's version.", ("version",), registry=registry)
        build.labels(__version__).set(1)
        tasks = Gauge(
            "mcp_gateway_asyncio_tasks", "Tasks in the event loop. Growth at rest is a leak.", registry=registry
        )
        tasks.set_function(partial(_count_tasks, asyncio.get_running_loop()))
        registry.register(_DroppedLogLines())
        self.calls = counter("calls", "Calls that ended.", *_CALL_LABELS[1:], "client_revision")
        self.duration = Histogram(
            "mcp_server_operation_duration_seconds",
            "A call's time from its first request to its outcome, waiting on people included.",
            _CALL_LABELS,
            buckets=_CALL_BUCKETS,
            registry=registry,
        )
        self.questions = counter(
            "questions", "Questions that were put to a client, by how they ended.", "kind", "action"
        )
        self.waiting = Histogram(
            "mcp_gateway_question_wait_seconds",
            "Time from a question to its answer or withdrawal.",
            ("route", "kind"),
            buckets=_WAIT_BUCKETS,
            registry=registry,
        )
        self.rejected_state = counter("rejected_state", "Retries whose requestState was refused.", "reason")
        self.refused = counter("refused_requests", "Requests that were refused before they became calls.", "reason")
        self.state_lost = counter("state_lost", "Calls that found their conversation's upstream session gone.", "cause")
        self.candidate_calls = counter("candidate_calls", "Calls that ended on the route's candidate.", "outcome")
        self.shadows = counter("shadow_calls", "Calls that were copied to the candidate, by comparison.", "result")
        self.reloads = Counter("mcp_gateway_reloads", "Reloads of the configuration.", ("result",), registry=registry)
        self.file_rejected = Gauge(
            "mcp_gateway_reload_rejected", "1 while a file's last change is not in force.", ("file",), registry=registry
        )
        self.upstream_up = gauge("upstream_up", "1 while the route's server answers, or its program starts.")
        self.tool_failures = counter("tool_failures", "Tool calls that failed.", "tool", "outcome")
        self.lossy_rewrites = counter("lossy_rewrites", "Translations that lost something, by rule.", "rule")
        self.calls_in_flight = gauge("calls_in_flight", "Calls that are running or parked, and listen streams.")
        self.parked_calls = gauge("parked_calls", "Calls that are held open upstream while a modern client answers.")
        self.upstream_sessions = gauge("upstream_sessions", "Upstream sessions and child processes.", "state")
        self.tasks = gauge("tasks", "Tasks that the gateway holds, finished ones included until they expire.")
        self.relayed = counter("relayed_requests", "Requests that were relayed to the replica that owns them.")
        self.takeovers = counter("takeovers", "Attempts to finish the call of a dead replica.", "method")
        self.store_up = Gauge(
            "mcp_gateway_store_up", "1 while the store answers, or if none is used.", registry=registry
        )
        self.store_up.set(1)
        self.client_sessions = gauge("client_sessions", "Sessions of legacy clients.")

    def forget_routes(self, routes: Collection[str]) -> None:
        """Drops every series of these routes. It looks at all series, so give it all the routes that go at once."""
        for metric in vars(self).values():
            if isinstance(metric, Counter | Gauge | Histogram):
                samples = (sample for family in metric.collect() for sample in family.samples)
                theirs = (sample.labels for sample in samples if sample.labels.get("route") in routes)
                for series in {tuple(value for name, value in labels.items() if name != "le") for labels in theirs}:
                    metric.remove(*series)
