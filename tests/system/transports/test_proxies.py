"""Reaching servers and issuers through a proxy or a Unix socket."""

import asyncio
import base64
import os
import tempfile

import pytest
from aiohttp import web
from yarl import URL

from gateway.auth.documents import UnavailableError, fetch_document
from gateway.auth.proxies import proxy_for
from gateway.config.load import load_settings
from gateway.config.values import ConfigError
from gateway.core.exchange.faults import NotDelivered
from tests.behaviour.bridging.helpers import dead_url, served
from tests.support.scripted_server import ScriptedServer, text
from tests.system.transports.raw import CLOSE, OK, fetch, resolve_names_to, sized

PROXY = "http://proxy.test:3128"
LOGIN = f"Basic {base64.b64encode(b'me:p@ss').decode()}"


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def address_of(proxy):
    return f"http://me:p%40ss@127.0.0.1:{proxy.port}"


def tunnel_to(server):
    async def copy(reader, writer):
        try:
            while data := await reader.read(2**16):
                writer.write(data)
        finally:
            writer.close()

    async def tunnel(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    return [OK + b"\r\n", tunnel, CLOSE]


@pytest.mark.parametrize(
    ("variables", "url", "expected"),
    [
        ({"HTTPS_PROXY": PROXY}, "https://server.test", PROXY),
        ({"HTTPS_PROXY": PROXY}, "http://server.test", None),
        ({"http_proxy": "proxy.test:3128", "HTTP_PROXY": "http://other.test"}, "http://server.test", PROXY),
        ({"ALL_PROXY": PROXY, "HTTPS_PROXY": ""}, "https://server.test", PROXY),
        *[
            ({"ALL_PROXY": PROXY}, f"http://{host}", None)
            for host in ("localhost", "LocalHost.", "a.localhost", "127.0.0.1", "127.9.9.9:80", "[::1]", "0.0.0.0")
        ],
        *[
            ({"ALL_PROXY": PROXY, "NO_PROXY": f"other.test, {entry}"}, "https://a.server.test", None)
            for entry in ("*", "server.test", ".server.test", "*.Server.test", "a.server.test:443")
        ],
        ({"ALL_PROXY": PROXY, "NO_PROXY": "ver.test,server.test:80,,10.0.0.0/8"}, "https://server.test", PROXY),
        ({"ALL_PROXY": PROXY, "no_proxy": "192.0.2.0/24"}, "http://192.0.2.7:3000", None),
        ({"ALL_PROXY": PROXY, "no_proxy": "192.0.2.0/30"}, "http://192.0.2.7:3000", PROXY),
        ({"ALL_PROXY": PROXY, "no_proxy": "[2001:db8::1]"}, "http://[2001:db8::1]", None),
    ],
)
def test_the_proxy_that_the_variables_choose(monkeypatch, variables, url, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert proxy_for(URL(url)) == (expected and URL(expected))


def test_a_proxy_of_another_kind_is_an_error_that_hides_its_password(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://me:secret@proxy.test")
    with pytest.raises(ConfigError, match=r"ALL_PROXY .* add server\.test to NO_PROXY") as caught:
        proxy_for(URL("https://server.test"))
    assert "secret" not in str(caught.value)


def test_the_variables_apply_to_servers_and_issuers_but_not_to_loopback(on_loop, monkeypatch):
    @on_loop
    async def _(bench):
        proxy, server = await bench.server(), await bench.server()
        resolve_names_to(monkeypatch, "127.0.0.1")
        monkeypatch.setenv("HTTP_PROXY", address_of(proxy))
        named = f"http://server.test:{server.port}/a%3Ab"
        proxy.replies += [[sized(b"{}")]] * 3
        client = bench.client(named)
        for request in (fetch(client), fetch(client), fetch_document(named.replace("%3A", ""), None)):
            await request
            assert proxy.header("proxy-authorization") == [LOGIN]
        assert proxy.heads[0].startswith(f"POST {named} ".encode())
        await fetch(bench.client(server.url))
        server.replies += [[sized(b"{}")]]
        await fetch_document(server.url, None)
        await fetch(bench.client(named, {"upstream.proxy": "off"}))
        assert (len(proxy.heads), len(server.heads)) == (3, 3)


def test_a_named_proxy_tunnels_tls_and_sees_none_of_the_servers_credentials(on_loop):
    @on_loop
    async def _(bench):
        proxy, server = await bench.server(), await bench.server(tls=True)
        proxy.replies += [tunnel_to(server)] * 2
        server.replies += [[sized(b"{}")]] * 3
        flags = {"upstream.proxy": address_of(proxy), "upstream.headers": {"X-Key": "secret"}}
        client = bench.client(server.url, flags)
        assert [await fetch(client), await fetch(client)] == [b"{}"] * 2
        assert (server.header("x-key"), server.header("proxy-authorization")) == (["secret"], [])
        [route] = load_settings(flags | {"upstream.url": server.url}, {}, None).routes.values()
        assert await fetch_document(server.url, bench.trust, route.upstream, "secret") == {}
        assert [head.split()[0] for head in proxy.heads] == [b"CONNECT"] * 2
        assert b"secret" not in b"".join(proxy.heads)
        assert proxy.header("proxy-authorization") == [LOGIN]


@pytest.mark.parametrize(("tls", "status"), [(True, 403), (True, 407), (True, 502), (False, 407)])
def test_a_proxy_that_refuses_delivers_nothing(on_loop, tls, status):
    @on_loop
    async def _(bench):
        proxy, server = await bench.server(), await bench.server(tls=tls)
        proxy.replies += [[sized(b"", start=b"HTTP/1.1 %d No\r\n" % status)]] * 3
        client = bench.client(server.url, flags := {"upstream.proxy": address_of(proxy)})
        with pytest.raises(NotDelivered, match=f"proxy answered HTTP {status}") as caught:
            await fetch(client)
        assert "me:" not in caught.value.message
        if tls:
            assert not await client.is_reachable()
            [route] = load_settings(flags | {"upstream.url": server.url}, {}, None).routes.values()
            with pytest.raises(UnavailableError, match=f"proxy answered HTTP {status}"):
                await fetch_document(server.url, None, route.upstream)
        assert not server.accepted


async def test_a_proxy_that_is_down_is_blamed(rig):
    with dead_url() as proxy:
        await served(rig, settings={"upstream.proxy": proxy.removesuffix("/mcp")})
        assert "Check that the proxy is running" in (await rig.modern().call("where")).error["message"]


@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
@pytest.mark.parametrize(("url", "path"), [("unix:{}", "/mcp"), ("unix://{}:/v1/mcp?a=b", "/v1/mcp?a=b")])
async def test_a_server_on_a_unix_socket(rig, revision, url, path):
    server, seen = ScriptedServer(revision), set()

    async def intercept(request, message):
        if request.path.startswith("/.well-known/"):
            return web.json_response({"resource": "own", "authorization_servers": ["https://issuer.test"]})
        seen.add((request.host, request.path_qs))
        return None

    @server.tool
    async def hello(turn):
        return text("hello")

    server.intercept = intercept
    socket = rig.stack.enter_context(tempfile.TemporaryDirectory()) + "/server.sock"  # its length is limited
    gateway = await rig.serve(url.format(socket))
    assert f"unix:{socket}: no such file" in (await rig.modern().call("hello")).error["message"]
    rig.stack.push_async_callback((await server.start()).close)
    await web.UnixSite(server._runner, socket).start()
    assert (await rig.modern().call("hello")).text == "hello"
    assert seen == {("localhost:80", path)}
    metadata = await rig.http.get(URL(gateway.url_of("default")).with_path("/.well-known/oauth-protected-resource"))
    assert (await metadata.json())["authorization_servers"] == ["https://issuer.test"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"upstream.url": "unix:"}, "name the socket once"),
        ({"upstream.url": "https://server.test", "upstream.socket": "/a.sock"}, "starts with http://"),
        ({"upstream.url": "unix:/a.sock", "upstream.proxy": PROXY}, "through a proxy"),
        ({"upstream.url": "http://server.test", "upstream.proxy": "socks5://me:secret@proxy.test"}, "expected `off`"),
        ({"upstream.command": ["server"], "upstream.proxy": PROXY}, "proxy is for a url"),
    ],
)
def test_settings_that_cannot_work_are_refused(flags, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        load_settings(flags, {}, None)
    assert "secret" not in str(caught.value)
