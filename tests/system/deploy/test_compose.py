"""The Compose example, with local processes on loopback in place of its containers."""

import base64
import json
import secrets

from tests.support.processes import free_port, run
from tests.support.scripted_clients import accept
from tests.support.scripted_server import form, text
from tests.support.tools import ROOT, require

DEPLOY = ROOT / "deploy"


def compose_config(check=True, **variables):
    command = [require("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format=json"]
    return run(command, env={"UPSTREAM_URL": "", "STATE_KEYS": ""} | variables, check=check)


def test_a_missing_key_says_how_to_make_one():
    assert "openssl rand -base64 32" in compose_config(check=False, UPSTREAM_URL="http://127.0.0.1/mcp").stderr


async def test_approvals_cross_its_nginx_and_replicas(rig, start_process, start_gateway, tmp_path):
    server = await rig.server()

    @server.tool
    async def deploy(turn):
        return text((await turn.ask("elicitation/create", form()))["result"]["content"]["answer"])

    key = base64.b64encode(secrets.token_bytes(32)).decode()
    services = json.loads(compose_config(UPSTREAM_URL=server.url, STATE_KEYS=key).stdout)["services"]
    store_port, port = free_port(), free_port()
    store = [require("redis-server"), *services["valkey"]["command"][1:], "--bind", "127.0.0.1", "--port", store_port]
    start_process(store, port=store_port, cwd=tmp_path)

    site, gateways = (DEPLOY / "nginx.conf").read_text().replace("listen 8080", f"listen 127.0.0.1:{port}"), []
    for name in services["nginx"]["depends_on"]:
        assert services[name]["build"]["context"] == str(ROOT)
        variables = services[name]["environment"]
        variables["MCP_GATEWAY_STORE"] = variables["MCP_GATEWAY_STORE"].replace(
            "valkey:6379", f"127.0.0.1:{store_port}"
        )
        gateways.append(start_gateway(env=variables))
        site = site.replace(f"{name}:8080", f"127.0.0.1:{gateways[-1].port}")
    folders = "".join(f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = (
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}} http {{ access_log off; {folders} {site} }}"
    )
    (tmp_path / "nginx.conf").write_text(main)
    start_process([require("nginx"), "-e", "stderr", "-c", tmp_path / "nginx.conf"], port=port)

    client = rig.modern(url=f"http://127.0.0.1:{port}/mcp")
    asked = await client.call("deploy", {"larger than nginx takes by default": "x" * 2**21})
    assert (await client.retry(asked, {"answer": accept(answer="yes")})).text == "yes"
    assert sum(gateway.metric("mcp_gateway_relayed_requests_total") for gateway in gateways) == 1
    assert (await client.call("deploy", headers={"Host": "rebound.example"})).status == 403
