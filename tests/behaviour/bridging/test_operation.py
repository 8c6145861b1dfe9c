"""What an operator sees: several routes, health, metrics, logs and start-up errors."""

import json
import socket
import subprocess

import pytest

from tests.behaviour.bridging.helpers import YES, dead_url, hanging, served, stocked
from tests.support.gateways import gateway_command
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN, text

pytestmark = pytest.mark.slow


async def admin(rig, path):
    async with rig.http.get(f"http://{rig.gateway.admin_address}{path}") as response:
        return response.status, await response.text()


async def test_each_route_has_its_own_path_and_fails_on_its_own(rig, tmp_path):
    old, new, config = await stocked(rig), await stocked(rig, MODERN), tmp_path / "servers.json"
    with dead_url() as dead:
        servers = {"old": {"url": old.url}, "new": {"url": new.url}, "dead": {"url": dead}}
        config.write_text(json.dumps({"mcpServers": servers | {"broken": {"command": str(tmp_path / "missing")}}}))
        gateway = await rig.serve(config=config)
        names = ("dead", "broken", "unknown", "old", "new")
        replies = [await rig.modern(url=f"http://{gateway.address}/{name}/mcp").call("where") for name in names]
        status, body = await admin(rig, "/readyz")
    assert [reply.status for reply in replies] == [502, 502, 404, 200, 200]
    assert [reply.text for reply in replies[3:]] == ["s1", "modern"]
    assert (status, json.loads(body)["routes"]) == (200, {"old": True, "new": True, "dead": False, "broken": False})
    client = await rig.legacy(url=gateway.url_of("old"))
    client.url = gateway.url_of("new")
    assert (await client.call("where")).status == 404


async def test_a_gateway_with_no_server_is_healthy_but_not_ready(rig):
    with dead_url() as url:
        await rig.serve(url)
        assert [(await admin(rig, path))[0] for path in ("/healthz", "/readyz", "/mcp")] == [200, 503, 404]
    async with rig.http.get(f"http://{rig.gateway.address}/metrics") as response:
        assert response.status == 404


async def test_metrics_follow_a_call_through_its_rounds(rig):
    await served(rig)
    client = rig.modern()
    asked = await client.call("deploy")
    assert 'mcp_gateway_parked_calls{route="default"} 1.0' in (await admin(rig, "/metrics"))[1]
    assert rig.metric("mcp_gateway_upstream_sessions", state="busy") == 1
    await rig.clock.advance(42)
    await client.retry(asked, YES)
    await client.retry(asked, YES)
    labels = {"mcp_method_name": "tools/call", "client_era": "modern", "server_era": "legacy", "outcome": "ok"}
    assert rig.metric("mcp_gateway_calls_total") == rig.metric("mcp_gateway_calls_total", **labels) == 1
    assert rig.metric("mcp_server_operation_duration_seconds_sum", **labels) == 42
    assert rig.metric("mcp_gateway_question_wait_seconds_sum") == 42
    assert rig.metric("mcp_gateway_questions_total", kind="elicitation", action="accept") == 1
    assert (rig.metric("mcp_gateway_parked_calls"), rig.metric("mcp_gateway_upstream_sessions", state="idle")) == (0, 1)


async def test_each_way_to_end_has_its_own_outcome_and_clients_choose_no_label(rig):
    server = await served(rig)

    @server.tool
    async def failing(turn):
        return text("no", isError=True)

    client = rig.modern()
    await client.call("failing")
    await client.request("made/up")
    (await hanging(client)).hang_up()
    await until(lambda: not server.hanging)
    await client.call("deploy")
    await rig.clock.advance(601)
    await until(lambda: rig.metric("mcp_gateway_calls_total") == 4)
    for outcome in ("tool_error", "error", "cancelled", "expired"):
        assert rig.metric("mcp_gateway_calls_total", outcome=outcome) == 1, outcome
    assert "made/up" not in (await admin(rig, "/metrics"))[1]


async def test_the_log_has_one_line_a_call_and_no_secret(rig, start_gateway):
    server = await stocked(rig)
    gateway = start_gateway("--upstream", f"{server.url}?key=SECRET", "--log-level", "debug")
    client = rig.modern(headers={"Authorization": "Bearer SECRET"}, url=gateway.url)
    asked = await client.call("deploy", {"password": "SECRET"})
    state = asked.result["requestState"]
    errors = [
        (await client.retry(asked, {"answer": {"action": "SECRET"}})).error,
        (await client.retry(asked, {"answer": accept(answer={"nested": "SECRET"})})).error,
        (await client.retry(asked, YES, state=state + "A")).error,
    ]
    assert (await client.retry(asked, {"answer": accept(answer="SECRET")})).text == "SECRET"
    await client.request("resources/read", {"uri": "db://user:SECRET@host/table?token=SECRET"})
    await server.close()
    errors.append((await client.call("line\nbreak", headers={"Mcp-Name": "=?base64?bGluZQpicmVhaw==?="})).error)
    shown = gateway.metrics() + json.dumps(errors)
    gateway.stop()  # so that the log is whole
    shown += gateway.logs()
    assert "SECRET" not in shown
    assert state[20:60] not in shown
    records = gateway.log_records()
    assert len(records) == len(gateway.logs().splitlines())
    calls = [record for record in records if record["event"] == "call"]
    assert [call["name"] for call in calls] == ["deploy", "db://host/table", "line\nbreak"]
    assert (calls[0]["outcome"], calls[0]["questions"], calls[0]["server_revision"]) == ("ok", 1, "2025-11-25")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--upstream {url} --listen {taken}", "address already in use. Choose another address with --listen"),
        ("--upstream {url} --admin-listen {taken}", "in use. Choose another address with --admin-listen"),
        ("--upstream {url} --listen 127.0.0.1:99999", "listen"),
        ("--upstream {url} --park-timeout soon", "park"),
        ("--upstream {url} -- cat", "either"),
        ("--upstream ftp://127.0.0.1", "http"),
        ("--env NOT_SET_ANYWHERE -- cat", "NOT_SET_ANYWHERE"),
        ("--config missing.yaml", "missing.yaml"),
        ("", "--upstream"),
    ],
)
def test_a_start_up_error_names_its_cause_with_no_traceback(arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as held, dead_url() as url:
        given = arguments.format(url=url, taken=f"127.0.0.1:{held.getsockname()[1]}").split()
        command = gateway_command("serve", "--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", *given)
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
