"""What a child gets of the gateway's environment."""

import json

import pytest
from mcp import Client, StdioServerParameters

from tests.behaviour.bridging.helpers import stdio_server
from tests.support.gateways import gateway_command

pytestmark = pytest.mark.slow


async def environment_of_child(command, variables):
    program, *arguments = map(str, command)
    async with Client(StdioServerParameters(command=program, args=arguments, env=variables), mode="legacy") as client:
        return json.loads((await client.call_tool("about")).content[0].text)["env"]


async def test_on_stdio_the_child_gets_what_it_would_from_the_host_less_the_gateways_own(tmp_path):
    (config := tmp_path / "gateway.yaml").write_text("auth: {keys: {ci: {env: CI_KEY}}}")
    for_server = {"MEMORY_FILE_PATH": "/data/memory.json", "EMPTY": "", "ZOOM": "1"}
    for_gateway = {"MCP_GATEWAY_CONFIG": str(config), "CI_KEY": "k" * 16}
    direct = await environment_of_child(stdio_server("legacy"), for_server)
    command = gateway_command("stdio", "--env", "ZOOM=2", "--", *stdio_server("legacy"))
    assert direct.items() >= for_server.items()
    assert await environment_of_child(command, for_server | for_gateway) == direct | {"ZOOM": "2"}


async def test_a_served_child_can_reach_the_network_as_the_gateway_does(rig, monkeypatch):
    names = ["SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "HTTPS_PROXY", "no_proxy", "npm_config_registry", "UV_INDEX_URL"]
    for name in [*names, "NPM_CONFIG_TOKEN", "UV_PUBLISH_TOKEN"]:
        monkeypatch.setenv(name, "the company's")
    await rig.serve(stdio_server("legacy"))
    environment = json.loads((await rig.modern().call("about")).text)["env"]
    assert {name for name, value in environment.items() if value == "the company's"} == set(names)
