"""Traces on, off, and broken."""

import sys

import pytest

from gateway.config.settings import TracingSettings
from gateway.telemetry.traces import open_spans
from tests.support.processes import free_port, run
from tests.support.scripted_clients import until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "variable", [None, "OTEL_SDK_DISABLED=true", "OTEL_TRACES_EXPORTER=none", "OTEL_EXPORTER_OTLP_PROTOCOL=grpc"]
)
def test_off_adds_no_stage(monkeypatch, collector, variable):
    if variable:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv(*variable.split("="))
    assert open_spans(TracingSettings()) is None


def test_off_imports_nothing():
    script = """
import sys, gateway.app
from gateway.config.settings import TracingSettings
gateway.app.open_spans(TracingSettings())
print([name for name in sys.modules if name.startswith("opentelemetry")])
"""
    assert run([sys.executable, "-c", script]).stdout == "[]\n"


WITHOUT_EXTRA = "import sys; sys.modules['opentelemetry'] = None; from gateway.cli.main import main; main()"


def test_an_inherited_endpoint_without_the_extra_is_only_a_warning(collector, start_gateway):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    gateway = start_gateway("--upstream", collector.url, program=[sys.executable, "-c", WITHOUT_EXTRA], env=variables)
    (warning,) = gateway.logged("tracing_problem")
    assert 'pip install ".[otel]"' in warning["error"]


def test_a_missing_extra_says_what_to_install(collector):
    serve = ["serve", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", "--upstream", collector.url]
    variables = {"MCP_GATEWAY_TRACING__ENDPOINT": collector.url}
    done = run([sys.executable, "-c", WITHOUT_EXTRA, *serve], env=variables, check=False)
    assert done.returncode == 2
    assert 'pip install ".[otel]"' in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("variable", "path"),
    [("OTEL_EXPORTER_OTLP_ENDPOINT", "/own/v1/traces"), ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "/own")],
)
async def test_standard_variables_and_the_last_flush(rig, collector, monkeypatch, variable, path):
    monkeypatch.setenv(variable, f"{collector.url}/own")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "orders")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    await rig.serve(await rig.server())
    await rig.modern().request("tools/list")
    await rig.stack.aclose()
    inward, _ = await until(lambda: collector.pair("tools/list"))
    assert inward.resource["service.name"] == "orders"
    assert collector.paths == [path]


async def test_a_collector_that_is_down_costs_no_call_and_is_logged(rig, start_gateway):
    server = await rig.server()
    variables = {"MCP_GATEWAY_TRACING__ENDPOINT": f"http://127.0.0.1:{free_port()}", "OTEL_EXPORTER_OTLP_TIMEOUT": "1"}
    gateway = start_gateway("--upstream", server.url, env=variables)
    assert "tools" in (await rig.modern(url=gateway.url).request("tools/list")).result
    await until(lambda: any(line["event"] == "tracing_problem" for line in gateway.log_records()))
    assert all(line.startswith("{") for line in gateway.logs().splitlines())
