"""The official client signs in to a server that is its own authorization server, with the chart's configuration."""

import asyncio
import sys
from pathlib import Path

import aiohttp
import httpx2
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.support.processes import free_port
from tests.system.deploy.helm import Helm, config_text

PAGES = ["/.well-known/oauth-authorization-server", "/authorize", "/token", "/register", "/login"]


async def sign_in(address, public):
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as browser:
        async with browser.get(address) as page:
            assert str(page.url).startswith(f"{public}/login/")
        async with browser.post(page.url, data={"password": "open sesame"}, headers={"Origin": public}) as callback:
            return callback.status


async def test_sign_in_behind_the_sidecar(rig, start_process, tmp_path):
    server_port, listen = free_port(), f"127.0.0.1:{free_port()}"
    public = f"http://{listen}"
    start_process(
        [sys.executable, Path(__file__).with_name("issuing_server.py"), server_port, public], port=server_port
    )
    values = {
        "server": {"image": "orders:1", "port": server_port},
        "publicUrl": public,
        "upstream": {"passPaths": PAGES},
    }
    (config := tmp_path / "gateway.yaml").write_text(config_text(Helm(tmp_path).render(**values)))
    await rig.serve(None, {"listen": listen}, config=config)
    visits = []

    async def open_url(address):
        visits.append(asyncio.ensure_future(sign_in(address, public)))

    for mode in ("legacy", "auto"):
        async with (
            asyncio.timeout(40),
            httpx2.AsyncClient(auth=BrowserAuth("test", open_url=open_url), timeout=40) as http,
            Client(streamable_http_client(f"{public}/mcp", http_client=http), mode=mode) as client,
        ):
            assert (await client.call_tool("audience")).content[0].text == f"{public}/mcp"
    assert await asyncio.gather(*visits) == [200, 200]
