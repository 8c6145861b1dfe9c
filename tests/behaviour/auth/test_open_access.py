"""A route on which nothing checks the client is for this machine only, unless the operator says otherwise."""

import aiohttp
import pytest

from gateway.config.values import ConfigError
from tests.behaviour.auth.parts import CHILD, tool_server
from tests.support.scripted_clients import ModernClient

PUBLIC = {"public_url": "https://mcp.example.com"}
OPEN = {"auth.allow_unauthenticated": True}
LENDING = {"upstream.headers": {"Authorization": "Bearer the-gateways-own"}}
PROXIES = [
    {"X-Forwarded-For": "192.0.2.1"},
    {"X-Forwarded-Proto": "https", "Authorization": "Bearer nobody-checks-this"},
    {"Forwarded": "for=192.0.2.1"},
    {"Via": "1.1 proxy"},
    {"X-Real-IP": "192.0.2.1"},
    {"Host": "tunnel.example.com"},
]
TUNNEL = {"http.allowed_hosts": ["tunnel.example.com"]}


@pytest.mark.parametrize("unchecked", ["stdio", "own credentials", "stdio candidate"])
async def test_a_public_url_is_refused_until_open_access_is_meant(rig, unchecked):
    target = CHILD if unchecked == "stdio" else await rig.server()
    settings = {"own credentials": LENDING, "stdio candidate": {"candidate.command": list(map(str, CHILD))}}
    settings = PUBLIC | settings.get(unchecked, {})
    with pytest.raises(ConfigError, match=r"anyone who reaches the public URL.*--allow-unauthenticated"):
        await rig.serve(target, settings)
    await rig.serve(target, settings | OPEN)
    assert "capabilities" in (await rig.modern().request("server/discover")).result


@pytest.mark.parametrize("headers", PROXIES, ids=lambda headers: next(iter(headers)))
async def test_a_request_that_shows_a_proxy_is_refused_where_nothing_checks_it(rig, headers):
    await rig.serve(server := await tool_server(rig), LENDING | TUNNEL)
    reply = await rig.modern(headers=headers).call("hello")
    assert (reply.status, reply.error["data"]["reason"], server.received) == (403, "proxy_refused", [])
    assert (await rig.http.get(rig.gateway.url.replace("/mcp", "/sse"), headers=headers)).status == 403
    assert (await rig.modern().call("hello")).text == "hello"
    for settings in (LENDING | OPEN, {}):  # with no credentials of the gateway's, the server checks the client
        await rig.serve(server, settings | TUNNEL)
        assert (await rig.modern(headers=headers).call("hello")).text == "hello"


async def test_http_1_0_shows_a_plain_nginx(rig):
    await rig.serve(CHILD)
    async with aiohttp.ClientSession(version=aiohttp.HttpVersion10) as http:
        assert (await ModernClient(http, rig.gateway.url).call("show")).status == 403
