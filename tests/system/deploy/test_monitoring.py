"""The metrics, the alerts, the dashboard and their page agree with each other, and with Prometheus."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from prometheus_client.metrics import MetricWrapperBase

from gateway.telemetry.metrics import Metrics
from tests.support.processes import PATIENCE_SECONDS, free_port, run
from tests.support.scripted_clients import accept
from tests.support.scripted_server import form, text
from tests.support.tools import ROOT, require
from tests.system.deploy.helm import CHART, load_yaml

ALERTS, ALERT_TESTS = CHART / "files" / "alerts.yaml", Path(__file__).with_name("alerts.test.yaml")
RULES = load_yaml(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
PAGE = (ROOT / "docs" / "observability.md").read_text()
SCRAPE_LABELS = {"job", "instance", "namespace"}


@pytest.fixture
async def defined():
    """Each of the gateway's own metrics, by its exposed name: its type and its labels."""
    collectors = Metrics().registry._collector_to_names
    exposed = {
        f"{family.name}_total": ("counter", set())
        for family in Metrics().registry.collect()
        if family.type == "counter" and family.name.startswith("mcp_")
    }
    # A collector of the gateway's own has no labels. The library's metrics know theirs before any sample does.
    return exposed | {
        metric._name + ("_total" if metric._type == "counter" else ""): (metric._type, set(metric._labelnames))
        for metric in collectors
        if isinstance(metric, MetricWrapperBase)
    }


@pytest.fixture
async def traffic(rig):
    """Sends a little of everything through a gateway."""
    server = await rig.server()

    @server.tool
    async def deploy(turn):
        await turn.ask("elicitation/create", form())
        return text("done")

    await rig.serve(server)
    modern, legacy = rig.modern(), await rig.legacy("2025-06-18")

    async def send():
        asked = await modern.call("deploy")
        await modern.retry(asked, state="made up")
        assert (await modern.retry(asked, {"answer": accept(answer="yes")})).text == "done"
        await legacy.request("tools/list")
        await legacy.call("no-such-tool")
        await modern.post(b"{")

    return send


def table_rows(heading):
    """The cells of the last table under a heading of the page, each as the list of its code spans."""
    section = re.split(r"\n#+ ", PAGE.partition(f"# {heading}\n")[2])[0]
    rows = re.findall(r"(?m)(?:^\|.*\n)+", section)[-1].splitlines()[2:]
    return [[re.findall(r"`([^`]+)`", cell) or [cell.strip()] for cell in row.split("|")[1:-1]] for row in rows]


async def test_promtool_accepts_the_metrics(rig, traffic):
    await traffic()
    async with rig.http.get(f"http://{rig.gateway.admin_address}/metrics") as response:
        exposed = await response.text()
    assert "mcp_server_operation_duration_seconds_bucket" in exposed
    run([require("promtool"), "check", "metrics"], stdin=exposed)


def test_promtool_accepts_the_alerts_and_each_fires_when_it_should():
    run([require("promtool"), "check", "rules", "--lint-fatal", ALERTS])
    run([require("promtool"), "test", "rules", ALERT_TESTS])
    assert set(re.findall(r"McpGateway\w+", ALERT_TESTS.read_text())) == {rule["alert"] for rule in RULES[1:]}


async def test_every_metric_and_label_that_is_named_exists(defined):
    labels_of = {name: set() for name in ["up", *(s.name for f in Metrics().registry.collect() for s in f.samples)]}
    for name, (kind, labels) in defined.items():
        labels_of |= {f"{name}_bucket": labels | {"le"}} if kind == "histogram" else {name: labels}
    queries = [rule["expr"] + " ".join(rule.get("annotations", {}).values()) for rule in RULES]
    queries += [target["expr"] + target["legendFormat"] for target in TARGETS]
    queries += [variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    for query in queries:
        metrics = re.findall(r"\b(?:mcp_\w+|process_\w+|up(?=\{))", query.replace("mcp_method_name", ""))
        assert metrics, query
        assert set(metrics) <= set(labels_of), query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        named = {*grouped, *re.findall(r'(\w+)=~?"', query), *re.findall(r"\{\{(?: \$labels\.)?(\w+)", query)}
        assert named <= SCRAPE_LABELS.union(*(labels_of[metric] for metric in metrics)), query


def test_every_outcome_reason_and_event_that_is_named_exists():
    source = "".join(path.read_text() for path in (ROOT / "gateway").rglob("*.py"))
    matched = re.findall(r'(?:outcome|reason)=~?"(.*?)"', " ".join(item["expr"] for item in [*RULES, *TARGETS]))
    words = {word for pattern in matched for word in pattern.split("|")}
    words |= {word for row in table_rows("Logs") for word in row[0]}
    assert {"outcome_unknown", "store_down", "tampered"} <= words
    assert [word for word in words if not re.search(f'"{word}"', source)] == []


def test_the_page_lists_every_metric(defined):
    listed = {name: set(labels) - {""} for [name], labels, _ in table_rows("Metrics")}
    assert listed == {name: labels - {"route"} for name, (_, labels) in defined.items()}


async def test_prometheus_answers_every_panel(rig, traffic, start_process, tmp_path):
    job = {"job_name": "mcp-era-gateway", "static_configs": [{"targets": [str(rig.gateway.admin_address)]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job], "rule_files": [str(ALERTS)]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    port = free_port()
    flags = [f"--config.file={tmp_path}/config.json", f"--storage.tsdb.path={tmp_path}/data"]
    start_process([require("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"], port=port)
    # The traffic has no second replica and loses nothing in translation.
    metrics = rig.gateway.metrics
    for series in (
        metrics.relayed.labels("a"),
        metrics.takeovers.labels("a", "resume"),
        metrics.lossy_rewrites.labels("a", "b"),
    ):
        series.inc()

    async def has_data(query):
        for variable, value in {"$job": ".+", "$route": ".+", "$__rate_interval": "5m", "$__range": "1h"}.items():
            query = query.replace(variable, value)
        async with rig.http.post(f"http://127.0.0.1:{port}/api/v1/query", data={"query": query}) as response:
            if response.status == 503:  # still starting
                return False
            answer = await response.json()
        assert answer["status"] == "success", (query, answer)
        return bool(answer["data"]["result"])

    empty = [target["expr"] for target in TARGETS]
    for _ in range(2 * PATIENCE_SECONDS):
        await traffic()
        if not (empty := [query for query in empty if not await has_data(query)]):
            break
        await asyncio.sleep(0.5)
    assert empty == []
