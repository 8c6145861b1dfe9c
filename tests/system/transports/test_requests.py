"""What the HTTP client sends."""

import base64

import pytest

from gateway.core.exchange.call import LOCAL_CALLER, Caller
from gateway.core.exchange.faults import NotDelivered
from gateway.proxy.upstream.transports.http_reply import POST_HEADERS
from gateway.proxy.upstream.transports.link import Cookies
from tests.system.transports.raw import fetch, post, sized


def test_each_header_is_sent_once_whatever_its_case(on_loop):
    @on_loop
    async def _(bench):
        server = await bench.server()
        own = {"ACCEPT": "text/html", "User-Agent": "own", "X-Key": "own", "Transfer-Encoding": "chunked"}
        client = bench.client(server.url, {"upstream.headers": own})
        caller = Caller("a", {"x-key": "caller", "mcp-session-id": "another's", "content-length": "0"})
        await fetch(client, POST_HEADERS | {"Mcp-Session-Id": "ours"}, caller=caller)
        expected = {
            "accept": [POST_HEADERS["Accept"]],
            "accept-encoding": ["identity"],
            "user-agent": ["own"],
            "x-key": ["own"],
            "mcp-session-id": ["ours"],
            "content-length": ["2"],
            "transfer-encoding": [],
        }
        assert {name: server.header(name) for name in expected} == expected


def test_a_sessions_cookies_join_the_operators(on_loop):
    @on_loop
    async def _(bench):
        server, cookies = await bench.server(), Cookies()
        client = bench.client(server.url, {"upstream.headers": {"Cookie": "login=1; node=old"}})
        server.replies += [
            [sized(b"", b"Set-Cookie: node = b; Path=/", b"Set-Cookie: x=1", b"Set-Cookie: y=1; Max-Age=05")],
            [sized(b"", b"Set-Cookie: x=deleted; Max-Age=-1; Secure")],
        ]
        for _ in range(3):
            cookies.take(response := await post(client, cookies.header), LOCAL_CALLER, client.seen)
            response.release()
        assert server.header("cookie") == ["login=1; node=b; y=1"]


@pytest.mark.parametrize(
    ("attributes", "is_kept"),
    [
        (b"Expires=Thu, 01 Jan 1970 00:00:00 GMT", False),
        (b"expires=Thu, 01-Jan-1970 00:00:01 GMT; Partitioned", False),
        (b"Expires=Fri, 01 Jan 2100 00:00:00 GMT", True),
        (b"Expires=soon", True),
        (b"Expires=Thu, 01 Jan 1970 00:00:00 GMT; Max-Age=60", True),
        (b"Expires=Thu, 01 Jan 1970 00:00:00 GMT; Max-Age=soon", False),
    ],
)
def test_a_server_deletes_a_cookie_with_a_date_in_the_past(on_loop, attributes, is_kept):
    @on_loop
    async def _(bench):
        cookies = Cookies()
        _, client = await bench.pair([sized(b"", b"Set-Cookie: x=old", b"Set-Cookie: x=new; " + attributes)])
        cookies.take(response := await post(client, {}), LOCAL_CALLER, client.seen)
        response.release()
        assert cookies.values == ({"x": "new"} if is_kept else {})


def test_illegal_header_text_is_not_sent(on_loop):
    @on_loop
    async def _(bench):
        server, client = await bench.pair()
        for text in ("a\r\nb: c", "a\n", "a\r", "\0", "\x1b", "\x7f", "\ud800", "\udcff"):
            for headers in ({"x": text}, {text: "x"}):
                with pytest.raises(NotDelivered, match="illegal"):
                    await fetch(client, headers)
        assert not server.accepted
        await fetch(client, {"x": "a\tb é"})
        assert server.header("x") == ["a\tb é"]


@pytest.mark.parametrize(("info", "meant"), [("me:p%40ss", b"me:p@ss"), ("me", b"me:"), (":token", b":token")])
def test_user_info_becomes_basic_credentials(on_loop, info, meant):
    @on_loop
    async def _(bench):
        server = await bench.server()
        await fetch(bench.client(server.url.replace("://", f"://{info}@")))
        assert server.header("authorization") == [f"Basic {base64.b64encode(meant).decode()}"]
        assert server.header("host") == [f"127.0.0.1:{server.port}"]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/arn%3Aaws%2Fx/mcp?at=12%3A00&s=a%2Bb+c%7e", None),
        ("/a:b@c;d=e/mcp?list[]=1&url=http://x/?y", None),
        ("/café menu?q=é #part", "/caf%C3%A9%20menu?q=%C3%A9%20"),
        ("?a=1", "/?a=1"),
    ],
)
def test_a_url_is_sent_as_it_was_written(on_loop, given, sent):
    @on_loop
    async def _(bench):
        server = await bench.server()
        origin = server.url.removesuffix("/mcp")
        server.replies.append([sized(b"", f"Location: {origin}{given}".encode(), start=b"HTTP/1.1 307 Moved\r\n")])
        await fetch(bench.client(origin + given))
        assert [head.split(b" ")[1].decode() for head in server.heads] == [sent or given] * 2


def test_a_redirect_from_a_path_that_looks_like_a_host(on_loop):
    @on_loop
    async def _(bench):
        server = await bench.server()
        location = f"Location: {server.url}/a b?c=d".encode()
        server.replies.append([sized(b"", location, start=b"HTTP/1.1 307 Moved\r\n")])
        assert await fetch(bench.client(server.url.replace("/mcp", "//mcp"))) == b"next"
        assert [head.split(b" ")[1] for head in server.heads] == [b"//mcp", b"/mcp/a%20b?c=d"]
