"""A client's query string: listed parameters cross and tell callers apart, and the log names the others."""

import pytest
from structlog.testing import capture_logs
from yarl import URL

from gateway.config.load import load_settings
from gateway.config.values import ConfigError
from tests.support.scripted_clients import LegacyClient, ModernClient, Reply
from tests.support.scripted_server import text
from tests.system.faults.pairs import HTTP_UPSTREAMS, across, reason

LISTED = {"auth.forward_query": ["read_only", "tag"]}
KEY = {"auth.keys": {"alice": "a-key-that-is-long-enough"}}
BEARER = {"Authorization": "Bearer a-key-that-is-long-enough"}


def queries_seen(server):
    seen = []

    async def note(request, message):
        seen.append((request.method, request.rel_url.raw_query_string))

    server.intercept = note
    return seen


async def client_at(pair, query, headers=None):
    url = URL(f"{pair.rig.gateway.url_of('default')}?{query}", encoded=True)
    if pair.era == "modern":
        return ModernClient(pair.rig.http, url, headers=headers)
    return await LegacyClient(pair.rig.http, url, headers=headers).initialize()


@across(HTTP_UPSTREAMS)
async def test_listed_parameters_go_with_every_request_and_cannot_replace_the_operators(pair):
    seen = queries_seen(pair.server)
    await pair.rig.serve(f"{pair.server.url}?team=a%3Ab", {"auth.forward_query": ["read_only", "tag", "team"]})
    client = await client_at(pair, "tag=z;admin=1&other=1&read%5Fonly=true&team=evil&tag=%C3%A9+%FF")
    assert (await (await pair.ask(client))("yes")).text == "yes"
    assert {query for _, query in seen} == {"team=a%3Ab&read_only=true&tag=z%3Badmin%3D1&tag=%C3%A9%20%FF"}


@across(["modern-http"], ["modern"])
async def test_nor_can_they_replace_those_in_a_candidates_url(pair, tmp_path):
    seen = queries_seen(pair.server)
    (rules := tmp_path / "rules.yaml").write_text("rules: [{match: {tool: echo}, candidate: true}]")
    settings = {"candidate": {"url": f"{pair.server.url}?read_only=true"}, "rules": rules}
    await pair.rig.serve(await pair.rig.server(), LISTED | settings)
    assert (await (await client_at(pair, "read_only=false&tag=a")).call("echo")).text == "hello"
    assert seen[-1][1] == "read_only=true&tag=a"


@across(["legacy-sse"])
async def test_a_server_on_http_sse_gets_them_with_its_stream(pair):
    seen = queries_seen(pair.server)
    await pair.rig.serve(pair.server.target, LISTED)
    assert (await (await client_at(pair, "read_only=true")).call("echo")).text == "hello"
    assert {query for verb, query in seen if verb == "GET"} == {"read_only=true"}


@across(["legacy-http"], ["modern"])
@pytest.mark.parametrize(
    ("settings", "headers"),
    [
        ({}, None),
        (KEY, BEARER),
        ({"sessions.anonymous": "isolated", "sessions.conversation_header": "X-Chat"}, {"X-Chat": "1"}),
        ({"sessions.anonymous": "isolated"}, "cookie"),
    ],
)
async def test_another_query_never_gets_the_same_session(pair, settings, headers):
    @pair.server.tool
    async def where(turn):
        return text(turn.session.id)

    await pair.rig.serve(pair.server.target, LISTED | settings)
    if headers == "cookie":
        headers = {"Cookie": (await pair.rig.modern().request("server/discover")).headers["Set-Cookie"].split(";")[0]}
    queries = ["read_only=true&tag=a", "tag=a&unlisted=1&read_only=true", "read_only=false&tag=a", ""]
    first, same, *others = [(await (await client_at(pair, query, headers)).call("where")).text for query in queries]
    assert first == same
    assert len({first, *others}) == 3


@across(HTTP_UPSTREAMS, ["legacy"])
async def test_a_session_refuses_a_request_with_another_query(pair):
    await pair.rig.serve(pair.server.target, LISTED)
    client = await client_at(pair, "read_only=true")
    client.url = pair.rig.gateway.url_of("default")
    assert (reason(await client.call("echo")), pair.server.runs["echo"]) == ("unknown_session", 0)


@across(["modern-http"], ["legacy"])
async def test_a_client_on_http_sse_gives_its_query_once(pair):
    seen = queries_seen(pair.server)
    gateway = await pair.rig.serve(pair.server.target, KEY | {"auth.forward_query": ["session"]})
    base = gateway.url_of("default").removesuffix("/mcp")
    response = await pair.rig.http.get(f"{base}/sse?session=mine", headers=BEARER)
    endpoint = (await response.content.readuntil(b"\n\n")).decode().partition("data: ")[2].strip()
    client, stream = LegacyClient(pair.rig.http, base + endpoint, headers=BEARER), Reply(response)
    await client.initialize()
    await stream.next()
    await client.call("echo")
    assert (await stream.next())["result"]["content"][0]["text"] == "hello"
    assert {query for _, query in seen} == {"session=mine"}
    stream.hang_up()


@across(["modern-http", "modern-stdio"], ["modern"])
async def test_the_log_names_each_other_parameter_once_and_no_value(pair):
    await pair.rig.serve(pair.server.target, {"auth.forward_query": ["tag"]})
    client = await client_at(pair, f"read_only=hunter2&tag=a&sk-{'hunter2' * 4}")
    with capture_logs() as lines:
        assert [(await client.call("echo")).text for _ in range(2)] == ["hello"] * 2
    names = [line["name"] for line in lines if line["event"] == "query_parameter_dropped"]
    assert names == ["read_only", *(["tag"] if isinstance(pair.server.target, list) else []), "(not shown)"]
    assert "hunter2" not in str(lines)


@across(["modern-http"], ["modern"])
async def test_a_value_that_the_server_echoes_is_not_recorded(pair, tmp_path):
    await pair.rig.serve(pair.server.target, LISTED | {"record.file": tmp_path / "calls.jsonl"})
    await (await client_at(pair, "tag=hunter2-hunter2")).call("echo", {"say": "got hunter2-hunter2"})
    await pair.rig.stack.aclose()
    recorded = (tmp_path / "calls.jsonl").read_text()
    assert ("got " in recorded, "hunter2" in recorded) == (True, False)


def test_one_session_for_all_callers_cannot_take_their_queries():
    with pytest.raises(ConfigError, match=r"auth\.forward_query"):
        load_settings({"upstream.url": "http://127.0.0.1:1/mcp", "sessions.state": "shared"} | LISTED, {}, None)
