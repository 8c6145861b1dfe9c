"""The official Python client signs in through the gateway, from nothing but its address."""

import asyncio

import httpx2
import jwt
import pytest
from aiohttp import web
from mcp import Client, types
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.behaviour.auth.issuer import private_key
from tests.behaviour.auth.parts import each_server, tool_server
from tests.support.processes import free_port


def protect(server, issuer, audience):
    """Makes the server check tokens itself. Its metadata knows only its own address."""
    well_known = "/.well-known/oauth-protected-resource/mcp"

    async def intercept(request, message):
        if request.path == well_known:
            return web.json_response({"resource": server.url, "authorization_servers": [issuer.url]})
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            jwt.decode(token, private_key("ES256", "one").public_key(), ["ES256"], audience=audience)
        except jwt.PyJWTError:
            challenge = f'Bearer resource_metadata="http://127.0.0.1:{server.port}{well_known}", scope="deploy"'
            return web.Response(status=401, headers={"WWW-Authenticate": challenge})
        return None

    server.intercept = intercept


@each_server
@pytest.mark.parametrize("client_mode", ["legacy", "2026-07-28"])
@pytest.mark.parametrize("mode", ["jwt", "forward"])
async def test_sign_in_and_approve(rig, issuer, mode, client_mode, revision):
    server, listen = await tool_server(rig, revision), f"127.0.0.1:{free_port()}"
    url, settings = f"http://{listen}/mcp", {"listen": listen}
    if mode == "jwt":
        settings |= {"auth.mode": "jwt", "auth.jwt": {"issuer": issuer.url, "required_scopes": "deploy"}}
    else:
        protect(server, issuer, url)
    await rig.serve(server, settings)
    visits = []

    async def open_url(page):
        visits.append(asyncio.ensure_future(rig.http.get(page)))

    async def approve(context, params):
        return types.ElicitResult(action="accept", content={"answer": "yes"})

    async with (
        asyncio.timeout(60),
        httpx2.AsyncClient(auth=BrowserAuth("test", open_url=open_url), timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), mode=client_mode, elicitation_callback=approve) as client,
    ):
        result = await client.call_tool("deploy")
    assert result.content[0].text == "yes"
    assert [page.status for page in await asyncio.gather(*visits)] == [200]
    assert [(asked["resource"], asked["scope"]) for asked in issuer.authorizations] == [(url, "deploy")]
    assert ("Authorization" in server.got("tools/call")[-1].headers) == (mode == "forward")
