"""Only the listed pages cross, and they are no way round the rules or to the gateway's credentials."""

import asyncio
import gzip
import json
import posixpath
import ssl
from urllib.parse import unquote

import pytest
from aiohttp import ClientPayloadError, web
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from gateway.config.values import ConfigError
from gateway.proxy.listeners.server_pages import is_plain_path
from tests.behaviour.auth.certificates import Authority
from tests.behaviour.auth.parts import ALICE, KEYS, routes_file
from tests.support.scripted_clients import until

PAGES = {"upstream.pass_paths": ["/login", "/.well-known/oauth-authorization-server"]}
CALL = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "erase"}})


class Site:
    """Answers any path. `seen` has each request but those for /mcp, with its body."""

    def __init__(self):
        self.seen = []

    async def start(self, rig, tls=None):
        runner = web.ServerRunner(web.Server(self._serve, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        rig.stack.push_async_callback(runner.cleanup)
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        self.url = f"{self.origin}/mcp"
        return self

    async def _serve(self, request):
        if request.path == "/mcp":
            return web.Response(status=404)
        self.certificate = request.transport.get_extra_info("peercert")
        self.seen.append((request, await request.read()))
        return await self.answer(request)

    async def answer(self, request):
        return web.Response(text="page")


@pytest.fixture
async def site(rig):
    return await Site().start(rig)


def fetch(rig, path, method="GET", **options):
    url = URL(f"http://{rig.gateway.address}{path}", encoded=True)
    return rig.http.request(method, url, allow_redirects=False, **options)


async def raw_status(rig, target):
    reader, writer = await asyncio.open_connection(*rig.gateway.address)
    writer.write(f"GET {target} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
    status = int((await reader.read()).split()[1])
    writer.close()
    return status


async def test_a_page_crosses_with_its_method_query_body_status_and_cookies(rig, site):
    async def answer(request):
        headers = [
            ("Set-Cookie", "a=1"),
            ("Set-Cookie", "b=2"),
            ("WWW-Authenticate", "Basic"),
            ("Content-Encoding", "gzip"),
        ]
        return web.Response(status=401, body=gzip.compress(b"\x00\xff"), headers=headers)

    site.answer = answer
    await rig.serve(site, PAGES | {"public_url": "https://mcp.example.com"})
    headers = {
        "Origin": "https://id.example.com",
        "Cookie": "a=0",
        "Authorization": "Bearer t",
        "X-Forwarded-Host": "x",
    }
    async with fetch(rig, "/login/caf%C3%A9/a%3Ab/?to=%2F..%2Fa+b&", "PUT", data=b"\xff", headers=headers) as response:
        assert (response.status, await response.read()) == (401, b"\x00\xff")
        assert (response.headers.getall("Set-Cookie"), response.headers["WWW-Authenticate"]) == (
            ["a=1", "b=2"],
            "Basic",
        )
    ((request, body),) = site.seen
    assert (request.method, request.raw_path, body) == ("PUT", "/login/caf%C3%A9/a%3Ab/?to=%2F..%2Fa+b&", b"\xff")
    expected = headers | {"X-Forwarded-Host": "mcp.example.com", "X-Forwarded-Proto": "https"}
    assert {name: request.headers[name] for name in expected} == expected


async def test_nothing_else_crosses_however_it_is_spelt(rig, site):
    await rig.serve(site, PAGES)
    escapes = [
        "..",
        "%2e%2e",
        ".%2E",
        "%252e%252e",
        "%25252e%25252e",
        "..;a",
        "..%3b",
        "..%20",
        "%20..",
        ".",
        "",
        "..%00",
    ]
    escapes += [
        "%c0%ae%c0%ae",
        "%u002e%u002e",
        "%EF%BC%8E%EF%BC%8E",
        "..\\..",
        "a%2f..%2f..",
        "a%5c..",
        "a%0d%0a",
        "\uff0e\uff0e",
    ]
    targets = [f"/login/{escape}/admin" for escape in escapes]
    targets += [
        "/admin",
        "/",
        "/loginx",
        "/login.json",
        "/LOGIN",
        "/%6cogin",
        "//login",
        "/login;a",
        "/login%2f",
        "/login/..",
    ]
    targets += ["/admin?/login", "/admin/../login", "/.well-known/other", "http://localhost/admin", "/login/..?a"]
    assert {target: status for target in targets if (status := await raw_status(rig, target)) not in (400, 404)} == {}
    assert site.seen == []
    assert await raw_status(rig, "http://other.invalid/login/v1.2/.hidden") == 200
    assert [request.headers["Host"] for request, _ in site.seen] == [site.origin.removeprefix("http://")]


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    st.lists(st.sampled_from(["/", ".", "..", "a", "%2e", "%2f", "%25", "2e", "2f", "5c", "%", ";", "\\"]), max_size=9)
)
def test_a_plain_path_stays_under_its_prefix_after_any_decoding(parts):
    path = "/login/" + "".join(parts)
    if is_plain_path(path):
        for _ in range(5):
            segments = (segment.partition(";")[0] for segment in path.replace("\\", "/").split("/"))
            assert f"{posixpath.normpath('/'.join(segments))}/".startswith("/login/")
            path = unquote(path)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (CALL.encode(), {}),
        (f"[{CALL}] and more".encode(), {}),
        (CALL.encode("utf-16"), {}),
        (CALL.upper().encode(), {}),
        (CALL.replace("jsonrpc", "json\\u0072pc").replace("method", "\\u006dethod").encode(), {}),
        (b'{"id": 1, "method"\n: "tools\\/call"}', {}),
        (gzip.compress(CALL.encode()), {"Content-Encoding": "gzip"}),
        (b"+AHsAIg-", {"Content-Type": "application/json; charset=utf-7"}),
        (b"id=1&%6Asonrpc=2.0", {}),
    ],
    ids=range(9),
)
async def test_no_mcp_message_reaches_a_server_that_would_take_it_at_any_path(rig, site, body, headers):
    await rig.serve(site, PAGES)
    async with fetch(
        rig, "/login", "POST", data=body, headers={"Content-Type": "application/json"} | headers
    ) as response:
        assert (response.status, site.seen) == (403, [])


async def test_an_ordinary_json_body_crosses(rig, site):
    await rig.serve(site, PAGES)
    body = {"token_endpoint_auth_method": "none", "method": "S256", "note": f"Run {CALL}?"}
    async with fetch(rig, "/login", "POST", json=body) as response:
        assert (response.status, json.loads(site.seen[0][1])) == (200, body)


async def test_no_credential_of_the_gateway_or_for_it_crosses(rig, site, monkeypatch):
    async def answer(request):
        return web.Response(headers=[("Set-Cookie", "mcp-review-account=forged"), ("Set-Cookie", "own=1")])

    site.answer = answer
    monkeypatch.setenv("TOKEN", "hunter2")
    own = {"upstream.headers": {"X-Org": "hunter2"}, "upstream.credentials": {"X-Token": {"env": "TOKEN"}}}
    await rig.serve(site.url.replace("//", "//user:hunter2@") + "?key=hunter2", PAGES | KEYS | own)
    cookie = "mcp-era-gateway-conversation=hunter2; own=0; __Host-mcp-review-account=hunter2"
    sent = {
        "Authorization": f"Bearer {ALICE}",
        "X-API-Key": ALICE,
        "X-Org": "x",
        "Mcp-Session-Id": "s1",
        "Cookie": cookie,
    }
    async with fetch(rig, "/login", headers=sent | {"X-Forwarded-User": "root"}) as response:
        assert response.headers.getall("Set-Cookie") == ["own=1"]
    async with fetch(rig, "/login", headers={"Authorization": "Basic YTpi"}) as response:
        assert response.status == 200
    (first, _), (second, _) = site.seen
    usual = {"host", "accept", "accept-encoding", "user-agent", "x-forwarded-host", "x-forwarded-proto"}
    assert {name.lower(): value for name, value in first.headers.items() if name.lower() not in usual} == {
        "cookie": "own=0"
    }
    assert (first.raw_path, second.headers["Authorization"]) == ("/login", "Basic YTpi")


async def test_the_gateways_client_certificate_is_not_shown_for_a_page(rig, tmp_path):
    authority = Authority(tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.file)
    tls.load_cert_chain(*authority.issue("server").values())
    tls.verify_mode = ssl.CERT_OPTIONAL
    site = await Site().start(rig, tls)
    await rig.serve(site, PAGES | {"upstream.tls": authority.issue("gateway") | {"ca_file": authority.file}})
    assert (await raw_status(rig, "/login"), site.certificate) == (200, None)


async def test_a_named_route_has_its_pages_under_its_prefix(rig, site, tmp_path):
    async def answer(request):
        return web.Response(status=302, headers={"Location": request.query.get("to", "")})

    site.answer = answer
    with_pages = {"upstream": {"url": site.url, "pass_paths": PAGES["upstream.pass_paths"]}}
    await rig.serve(config=routes_file(tmp_path, a=with_pages, ab={"upstream": site.url}))
    assert [await raw_status(rig, path) for path in ("/login", "/ab/login", "/alogin")] == [404] * 3
    assert await raw_status(rig, "/.well-known/oauth-authorization-server/a") == 302
    assert site.seen[0][0].path == "/.well-known/oauth-authorization-server"
    public = f"http://{rig.gateway.address}/a"
    for location, expected in [
        (f"{site.origin}/login/2?a=%2F#b", f"{public}/login/2?a=%2F#b"),
        ("/login/2", f"{public}/login/2"),
        ("cursor://callback?code=1", "cursor://callback?code=1"),
        ("https://id.example.com/login", "https://id.example.com/login"),
    ]:
        async with fetch(rig, "/a/login?" + URL().with_query(to=location).raw_query_string) as response:
            assert response.headers["Location"] == expected


async def test_the_gateways_own_paths_and_its_check_of_the_host_come_first(rig, site):
    await rig.serve(
        site, {"upstream.pass_paths": "/.well-known", "auth.authorization_servers": "https://id.example.com"}
    )
    async with fetch(rig, "/.well-known/oauth-protected-resource/mcp") as response:
        assert (await response.json())["authorization_servers"] == ["https://id.example.com"]
    async with fetch(rig, "/.well-known/other", headers={"Host": "rebound.example.com"}) as response:
        assert (response.status, site.seen) == (403, [])


async def test_pages_are_bounded_in_size_number_and_time(rig, site):
    async def answer(request):
        await asyncio.Event().wait()

    site.answer = answer
    await rig.serve(site, PAGES | {"limits.max_calls": 1, "limits.max_message_bytes": 2048, "timeouts.silence": 9})
    async with fetch(rig, "/login", "POST", data=b"a" * 2049) as response:
        assert response.status == 413
    waiting = asyncio.ensure_future(raw_status(rig, "/login"))
    await until(lambda: site.seen)
    assert await raw_status(rig, "/login") == 503
    await rig.clock.advance(9)
    assert await waiting == 502


async def test_a_page_is_streamed_and_one_that_is_cut_short_does_not_pass_for_whole(rig, site):
    cut = asyncio.Event()

    async def answer(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"first")
        await cut.wait()
        request.transport.abort()
        return response

    site.answer = answer
    await rig.serve(site, PAGES)
    async with fetch(rig, "/login") as response:
        assert await response.content.readany() == b"first"
        cut.set()
        with pytest.raises(ClientPayloadError):
            await response.read()


@pytest.mark.parametrize(
    ("target", "paths", "cause"),
    [
        ("http://127.0.0.1:1/api/mcp", "/API", "holds the server's MCP endpoint"),
        ("http://127.0.0.1:1/mcp/", "/mcp", "holds the server's MCP endpoint"),
        *[
            ("http://127.0.0.1:1/mcp", path, "expected path prefixes")
            for path in ("/", "login", "/a/*", "/a/../b", "/a%2f")
        ],
        (["server"], "/login", "for a url"),
    ],
)
async def test_a_list_that_would_pass_too_much_does_not_start(rig, target, paths, cause):
    with pytest.raises(ConfigError, match=cause):
        await rig.serve(target, {"upstream.pass_paths": paths})
