"""Host and Origin checks, and CORS."""

import pytest

from tests.behaviour.auth.parts import AS_ALICE, KEYS, address, open_old_stream, tool_server

PAGE = "https://app.example.com"
LISTED = KEYS | {"http.allowed_origins": PAGE}
ASKING = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,mcp-param-zone"}


async def test_the_server_gets_its_own_host_and_no_origin(rig):
    await rig.serve(server := await tool_server(rig), {"public_url": "https://mcp.example.com"})
    headers = {"Host": "mcp.example.com", "Origin": "https://mcp.example.com"}
    assert (await rig.modern(headers=headers).call("hello")).text == "hello"
    seen = {(item.headers["Host"], item.headers.get("Origin")) for item in server.received}
    assert seen == {(f"127.0.0.1:{server.port}", None)}


@pytest.mark.parametrize(
    "headers",
    [{"Host": "evil.example.com"}, {"Origin": "null"}, {"Origin": f"{PAGE}.evil.example"}, {"Origin": f"{PAGE}:8443"}],
)
async def test_a_strange_host_or_origin_is_refused(rig, headers):
    await rig.serve(server := await tool_server(rig), LISTED)
    reply = await rig.modern(headers=AS_ALICE | headers).call("hello")
    assert (reply.status, server.received) == (403, [])
    assert not {"Access-Control-Allow-Origin", "WWW-Authenticate"} & set(reply.headers)


async def test_health_needs_no_known_host_and_no_key(rig):
    gateway = await rig.serve(await tool_server(rig), KEYS | {"http.allowed_hosts": "mcp.example.com"})
    for path in ("/healthz", "/readyz"):
        response = await rig.http.get(f"http://{gateway.admin_address}{path}", headers={"Host": "10.1.2.3:9464"})
        assert response.status == 200


@pytest.mark.parametrize("path", ["/mcp", "/sse", "/messages", "/.well-known/oauth-protected-resource/mcp"])
async def test_a_preflight_comes_before_authentication(rig, path):
    await rig.serve(await tool_server(rig), LISTED)
    response = await rig.http.options(address(rig, path), headers=ASKING | {"Origin": PAGE})
    assert response.status == 204
    assert response.headers["Access-Control-Allow-Origin"] == PAGE
    assert response.headers["Access-Control-Allow-Headers"] == "authorization, mcp-param-zone"
    assert "Access-Control-Allow-Credentials" not in response.headers


@pytest.mark.parametrize("origin", ["https://other.example.com", "http://localhost:3000"])
async def test_an_unlisted_page_fails_its_preflight(rig, origin):
    await rig.serve(await tool_server(rig), LISTED)
    response = await rig.http.options(address(rig, "/mcp"), headers=ASKING | {"Origin": origin})
    assert response.status == 403
    assert "http.allowed_origins" in await response.text()
    assert "Access-Control-Allow-Origin" not in response.headers


async def test_a_listed_page_can_read_results_streams_and_challenges(rig):
    await rig.serve(await tool_server(rig), LISTED)
    client = await rig.legacy(headers=AS_ALICE | {"Origin": PAGE})
    old_stream, _ = await open_old_stream(rig, AS_ALICE | {"Origin": PAGE})
    refused = await rig.modern(headers={"Origin": PAGE}).call("hello")
    for reply in (client.greeting, await client.stream(), old_stream, refused):
        assert (reply.headers["Access-Control-Allow-Origin"], reply.headers["Vary"]) == (PAGE, "Origin")
        assert {"Mcp-Session-Id", "WWW-Authenticate"} <= set(reply.headers["Access-Control-Expose-Headers"].split(", "))
    old_stream.close()
    assert "Access-Control-Allow-Origin" not in (await rig.modern().call("hello")).headers
