"""A person's sign-in, with a scripted issuer and a browser that the test plays."""

import asyncio
import json
import socket

import pytest
from aiohttp import web

from gateway.proxy.upstream.oauth.source import TokenUnavailable
from tests.behaviour.auth.parts import YES, connect, each_client, each_server, tool_server
from tests.behaviour.oauth.parts import file_of, hello, person, serve
from tests.support.processes import free_port
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, text
from tests.support.tools import ROOT
from tests.system.faults.servers import start_server

FIXTURE = ROOT / "tests" / "fixtures" / "oauth-tokens-v1.json"


@pytest.fixture
async def signed_in(rig, issuer, desktop):
    server = await serve(rig, issuer)
    assert (await desktop.agree(rig.http, hello(rig))).text == "hello"
    return server


@each_server
@each_client
async def test_a_slow_person_signs_in_once_for_all_waiting_calls(rig, issuer, desktop, era, revision):
    server = await serve(rig, issuer, revision)

    async def one():
        return (await (await connect(rig, era)).call("hello")).text

    calls = asyncio.gather(*(one() for _ in range(3)))
    way_back = await desktop.way_back(rig.http)
    await rig.clock.advance(200)  # far longer than timeouts.startup
    await rig.http.get(way_back)
    assert (await calls, len(desktop.pages), server.runs["hello"]) == (["hello"] * 3, 1, 3)
    [asked], [registered] = issuer.authorizations, issuer.registrations
    assert (asked["resource"], asked["scope"], asked["code_challenge_method"]) == (server.url, "read", "S256")
    assert (registered["application_type"], registered["redirect_uris"]) == ("native", [asked["redirect_uri"]])
    assert "refresh_token" in registered["grant_types"]


async def test_a_server_on_http_sse(rig, issuer, desktop):
    rig.stack.push_async_callback((server := await start_server("legacy-sse")).close)
    server.tools["hello"] = lambda turn: asyncio.sleep(0, text("hello"))
    await rig.serve(issuer.guard(server), person() | {"upstream.transport": "sse", "upstream.era": "legacy"})
    assert (await desktop.agree(rig.http, hello(rig))).text == "hello"


async def test_the_tokens_are_their_owners_alone(signed_in):
    file = file_of(signed_in.url)
    assert {path.stat().st_mode & 0o777 for path in file.path.parent.iterdir()} == {0o600}
    assert file.path.parent.stat().st_mode & 0o777 == 0o700
    file.path.chmod(0o644)
    assert (file.read() is not None, file.path.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize("ending", ["expires", "is revoked"])
async def test_gateways_that_refresh_at_once_use_the_refresh_token_once(rig, issuer, desktop, signed_in, ending):
    gateways = [await rig.serve(signed_in, person()) for _ in range(4)]
    for refreshes in range(3):
        replies = await asyncio.gather(*(hello(rig, gateway) for gateway in gateways * 2))
        assert [reply.text for reply in replies] == ["hello"] * 8
        assert (issuer.grants().count("refresh_token"), issuer.reuses, len(desktop.pages)) == (refreshes, 0, 1)
        if ending == "expires":
            await rig.clock.advance(3601)
        else:
            issuer.access.clear()


async def test_gateways_that_start_at_once_open_one_page(rig, issuer, desktop):
    server = issuer.guard(await tool_server(rig))
    gateways = [await rig.serve(server, person()) for _ in range(3)]
    replies = await desktop.agree(rig.http, asyncio.gather(*(hello(rig, gateway) for gateway in gateways)))
    assert ([reply.text for reply in replies], len(desktop.pages)) == (["hello"] * 3, 1)


@pytest.mark.parametrize("whole_sign_in", [False, True], ids=["the access token", "the sign-in"])
async def test_what_is_revoked_while_a_call_is_parked_is_renewed(rig, issuer, desktop, signed_in, whole_sign_in):
    asked = await (client := rig.modern()).call("deploy")
    issuer.access.clear()
    if whole_sign_in:
        issuer.refresh.clear()
    retry = client.retry(asked, YES)
    reply = await (desktop.agree(rig.http, retry) if whole_sign_in else retry)
    # The client stays the same, because servers tie a session to it.
    assert (reply.text, signed_in.runs["deploy"], len(issuer.registrations)) == ("yes", 1, 1)


async def test_an_outage_of_the_issuer_loses_no_sign_in(rig, issuer, desktop, signed_in):
    issuer.is_down = True
    await rig.clock.advance(3590)
    assert (await hello(rig)).text == "hello"
    await rig.clock.advance(20)
    assert "HTTP 503" in (await hello(rig)).error["message"]
    issuer.is_down = False
    assert ((await hello(rig)).text, len(desktop.pages)) == ("hello", 1)


async def test_a_client_that_the_issuer_forgot_is_registered_again(rig, issuer, desktop, signed_in):
    issuer.access.clear()
    issuer.token_answer = lambda form: web.json_response({"error": "invalid_client"}, status=401)
    call = asyncio.ensure_future(hello(rig))
    way_back, issuer.token_answer = await desktop.way_back(rig.http), None
    await rig.http.get(way_back)
    assert ((await call).text, len(issuer.registrations)) == ("hello", 2)


@pytest.mark.parametrize(
    ("status", "body", "is_over"),
    [
        (200, {"error": "bad_refresh_token"}, True),
        (400, {"error": "interaction_required"}, True),
        (401, {"message": "Expired"}, True),
        (400, {"error": "temporarily_unavailable"}, False),
        (403, {}, False),
    ],
)
async def test_a_refresh_that_is_refused_in_any_words_leads_to_a_sign_in(
    rig, issuer, desktop, signed_in, status, body, is_over
):
    issuer.access.clear()
    issuer.token_answer = lambda form: web.json_response(body, status=status)
    call = asyncio.ensure_future(hello(rig))
    await until(lambda: call.done() or len(desktop.pages) == 2)
    assert call.done() != is_over
    issuer.token_answer = None
    assert (await (desktop.agree(rig.http, call) if is_over else hello(rig))).text == "hello"


async def test_a_client_that_was_given_once_serves_later_sign_ins(rig, issuer, desktop):
    issuer.metadata["registration_endpoint"] = None
    server = await serve(rig, issuer, client_id="given", redirect_url=f"http://127.0.0.1:{free_port()}/back")
    await desktop.agree(rig.http, hello(rig))
    file = file_of(server.url)
    for token in ("an-old-token", None):  # with an issuer that gives no refresh token, and after a refused refresh
        file.write(file.read().model_copy(update={"access_token": token, "refresh_token": None}))
        issuer.access.clear()
        await rig.serve(server, person())
        call = asyncio.ensure_future(hello(rig))
        await rig.http.get((await desktop.way_back(rig.http)).update_query(error="access_denied"))
        assert "access_denied" in (await call).error["message"]
    await rig.serve(server, person())
    assert (await desktop.agree(rig.http, hello(rig))).text == "hello"
    assert {asked["client_id"] for asked in issuer.authorizations} == {"given"}


async def test_pkce_may_be_assumed_only_of_an_issuer_that_declares_no_method(rig, issuer, desktop):
    issuer.metadata["code_challenge_methods_supported"] = ["plain"]
    server = await serve(rig, issuer, assume_pkce=True)
    assert "does not declare PKCE" in (await hello(rig)).error["message"]
    issuer.metadata["code_challenge_methods_supported"] = None
    await rig.serve(server, person(assume_pkce=True))
    assert (await desktop.agree(rig.http, hello(rig))).text == "hello"
    assert issuer.authorizations[0]["code_challenge_method"] == "S256"


async def test_a_403_asks_for_more_scopes_and_keeps_the_earlier_ones(rig, issuer, desktop, signed_in):
    issuer.needs["hello"] = "all"
    assert (await desktop.agree(rig.http, hello(rig))).text == "hello"
    assert (issuer.authorizations[-1]["scope"], signed_in.runs["hello"], len(issuer.registrations)) == (
        "all read",
        2,
        1,
    )


@pytest.mark.parametrize(("lack", "cause"), [("a scope", "wants scopes (read)"), ("the audience", "audience")])
async def test_a_token_that_is_refused_after_a_sign_in_opens_no_more_pages(rig, issuer, desktop, lack, cause):
    await serve(rig, issuer, MODERN)
    call = asyncio.ensure_future(hello(rig))
    way_back = await desktop.way_back(rig.http)
    if lack == "a scope":
        issuer.needs["hello"], issuer.authorizations[0]["scope"] = "read", "other"
    else:
        issuer.resource = "api://another"
    await rig.http.get(way_back)
    assert cause in (await call).error["message"]
    await rig.clock.advance(60)
    assert cause in (await hello(rig)).error["message"]
    assert len(desktop.pages) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"error": "access_denied", "code": ""}, "refused (access_denied)"),
        ({"iss": "https://other.test", "error": "a lie"}, "does not name the issuer"),
        ({"iss": None}, "does not name the issuer"),
    ],
)
async def test_a_response_that_is_not_a_yes_from_the_issuer(rig, issuer, desktop, change, cause):
    issuer.metadata["authorization_response_iss_parameter_supported"] = True
    await serve(rig, issuer)
    call = asyncio.ensure_future(hello(rig))
    way_back = await desktop.way_back(rig.http)
    query = {name: value for name, value in (dict(way_back.query) | change).items() if value is not None}
    page = await rig.http.get(way_back.with_query(query))
    for message in (await page.text(), (await call).error["message"], (await hello(rig)).error["message"]):
        assert cause in message and "a lie" not in message
    assert (issuer.forms, len(desktop.pages), page.content_type) == ([], 1, "text/plain")
    await rig.clock.advance(20)
    assert (await desktop.agree(rig.http, hello(rig))).text == "hello"


async def test_a_response_with_another_state_ends_nothing(rig, issuer, desktop):
    await serve(rig, issuer)
    call = asyncio.ensure_future(hello(rig))
    way_back = await desktop.way_back(rig.http)
    for stray in (way_back.update_query(state="é", code="planted"), way_back.with_path("/favicon.ico")):
        assert (await rig.http.get(stray)).status == 400
    await rig.http.get(way_back)
    assert (await call).text == "hello"


async def test_a_person_who_never_comes(rig, issuer, desktop):
    await serve(rig, issuer)
    call = asyncio.ensure_future(hello(rig))
    way_back = await desktop.way_back(rig.http)
    await until(lambda: rig.clock.has_timer(300))
    await rig.clock.advance(300)
    assert "nobody signed in within 300 s" in (await call).error["message"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", way_back.port))


async def test_serve_uses_a_sign_in_but_starts_none(rig, issuer, desktop):
    server = issuer.guard(await tool_server(rig))
    unattended = await rig.serve(server, {"upstream.oauth.grant": "authorization_code"})
    reply = await hello(rig, unattended)
    assert (reply.error["data"]["reason"], desktop.pages) == ("sign_in_needed", [])
    await desktop.agree(rig.http, hello(rig, await rig.serve(server, person())))
    assert (await hello(rig, unattended)).text == "hello"


@pytest.mark.parametrize(
    ("members", "supports_documents", "client_id"),
    [
        ({"client_id": "given", "client_metadata_url": "https://client.test/c.json"}, True, "given"),
        ({"client_metadata_url": "https://client.test/c.json"}, True, "https://client.test/c.json"),
        ({"client_metadata_url": "https://client.test/c.json"}, False, None),
    ],
)
async def test_the_order_of_the_kinds_of_client(rig, issuer, desktop, members, supports_documents, client_id):
    issuer.metadata |= {"client_id_metadata_document_supported": supports_documents}
    issuer.metadata |= {"scopes_supported": ["offline_access"]}
    await serve(rig, issuer, **members, redirect_url=(redirect_url := f"http://localhost:{free_port()}/back"))
    assert (await desktop.agree(rig.http, hello(rig))).text == "hello"
    [asked] = issuer.authorizations
    assert (asked["redirect_uri"], asked["scope"]) == (redirect_url, "offline_access read")
    assert (asked["client_id"], issuer.registrations) == (client_id, []) if client_id else issuer.registrations


@pytest.mark.parametrize(
    ("of_issuer", "of_server", "cause"),
    [
        ({"code_challenge_methods_supported": None}, {}, "upstream.oauth.assume_pkce"),
        ({"issuer": "https://honest.test"}, {}, "names another issuer"),
        ({"authorization_endpoint": "file:///etc/passwd"}, {}, "is not an https:// URL"),
        ({"token_endpoint": "http://issuer.test/token"}, {}, "is not an https:// URL"),
        ({"registration_endpoint": None}, {}, "upstream.oauth.client_id"),
        ({}, {"resource": "https://bank.test/mcp"}, "describes another resource"),
        ({}, {"authorization_servers": ["http://[broken"]}, "is not an https:// URL"),
    ],
)
async def test_metadata_that_cannot_be_trusted_opens_no_page(rig, issuer, desktop, of_issuer, of_server, cause):
    issuer.metadata, issuer.resource_metadata = of_issuer, of_server
    await serve(rig, issuer)
    assert cause in (await hello(rig)).error["message"]
    assert (desktop.pages, issuer.registrations) == ([], [])


async def test_a_given_client_is_not_shown_to_another_issuer(rig, issuer, desktop):
    server = await serve(rig, issuer, client_id="given")
    await desktop.agree(rig.http, hello(rig))
    other = await rig.stack.enter_async_context(type(issuer)(rig.clock))
    other.guard(server)
    assert "another authorization server" in (await hello(rig)).error["message"]
    assert (other.forms, len(desktop.pages)) == ([], 1)


@pytest.mark.parametrize(
    ("resource_path", "issuer_path", "metadata_path"),
    [
        ("/mcp", "/tenant", "/.well-known/oauth-authorization-server/tenant"),
        ("/mcp", "/tenant", "/.well-known/openid-configuration/tenant"),
        ("", "/tenant", "/tenant/.well-known/openid-configuration"),
        ("", "/", "/.well-known/openid-configuration"),
        (None, "", "/.well-known/oauth-authorization-server"),
    ],
)
async def test_every_place_of_metadata(rig, issuer, desktop, resource_path, issuer_path, metadata_path):
    server = await serve(rig, issuer)
    origin, guard = server.url.removesuffix("/mcp"), server.intercept
    documents = {metadata_path: issuer._metadata() | {"issuer": origin + issuer_path.rstrip("/")}}
    if resource_path is not None:
        resource = {
            "resource": server.url,
            "authorization_servers": [origin + issuer_path],
            "scopes_supported": ["all"],
        }
        documents[f"/.well-known/oauth-protected-resource{resource_path}"] = resource

    async def intercept(request, message):
        if request.path != "/mcp":
            return web.json_response(documents[request.path]) if request.path in documents else web.Response(status=404)
        return None if await guard(request, message) is None else web.Response(status=401)

    server.intercept = intercept
    call = asyncio.ensure_future(hello(rig))
    await rig.http.get((await desktop.way_back(rig.http)).without_query_params("iss"))
    assert (await call).text == "hello"
    assert issuer.authorizations[0].get("scope") == (None if resource_path is None else "all")


def test_the_file_of_version_1_is_read_whole_and_stays_where_it_is(tmp_path):
    file = file_of("https://MCP.example.com:443/mcp#top")
    assert file.path == tmp_path / ".mcp-era-gateway/tokens/mcp.example.com-7a930d27a3f5c4643da88c17.json"
    file.path.parent.mkdir(parents=True)
    content = json.loads(FIXTURE.read_text()) | {"from_a_later_release": 1}
    file.path.write_text(json.dumps(content))
    file.write(file.read())
    assert json.loads(file.path.read_text()) == content
    file.path.write_text(json.dumps(content | {"version": 2}))
    with pytest.raises(TokenUnavailable, match="newer release"):
        file.read()


async def test_a_damaged_file_means_a_new_sign_in(rig, desktop, signed_in):
    path = file_of(signed_in.url).path
    path.write_text(path.read_text()[:-40])
    assert (await desktop.agree(rig.http, hello(rig, await rig.serve(signed_in, person())))).text == "hello"
