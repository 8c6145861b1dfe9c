"""The grants that need no person: client credentials and token exchange."""

import asyncio

import pytest
from aiohttp import web

from gateway.auth.authenticator import build_authenticator
from gateway.config.load import load_settings
from gateway.config.values import ConfigError
from gateway.core.clock import Clock
from tests.behaviour.auth.parts import LEGACY, YES, connect, each_client, each_server, tool_server
from tests.behaviour.oauth.parts import CLIENT_ID, CLIENT_SECRET, CONFIDENTIAL, EXCHANGE
from tests.support.processes import free_port
from tests.support.scripted_clients import accept
from tests.support.scripted_server import text


def oauth(grant="client_credentials", **members):
    return {"upstream.oauth": {"grant": grant, **CONFIDENTIAL, **members}}


async def serve(rig, issuer, settings, revision=LEGACY):
    await rig.serve(server := issuer.guard(await tool_server(rig, revision)), settings)
    return server


def failure(reply):
    return reply.status, reply.error["data"]["reason"]


@each_server
@each_client
async def test_client_credentials_with_everything_discovered(rig, issuer, era, revision):
    server = await serve(rig, issuer, oauth(), revision)
    client = await connect(rig, era, {"Authorization": "Bearer the-clients-own"})
    assert [reply.text for reply in await asyncio.gather(*(client.call("hello") for _ in range(5)))] == ["hello"] * 5
    assert issuer.forms == [{"grant_type": "client_credentials", "resource": server.url, "scope": "read"}]
    assert not [item for item in server.received if "the-clients-own" in str(item.headers)]


@pytest.mark.parametrize("place", ["header", "form"])
async def test_a_given_token_url_and_a_secret_that_is_rotated_in_its_file(rig, issuer, tmp_path, place):
    issuer.secret_place, issuer.metadata = place, {"token_endpoint": None}
    (file := tmp_path / "secret").write_text("an-old-secret")
    given = oauth(token_url=f"{issuer.url}/token", client_secret={"file": file}, scopes="a b", audience="api")
    await serve(rig, issuer, given)
    reply = await rig.modern().call("hello")
    assert failure(reply) == (502, "token_unavailable")
    assert "invalid_client" in reply.error["message"] and "an-old-secret" not in reply.error["message"]
    file.write_text(f"\ufeff{CLIENT_SECRET}\r\n")
    assert (await rig.modern().call("hello")).text == "hello"
    assert (issuer.forms[0]["scope"], issuer.forms[0]["audience"]) == ("a b", "api")


async def test_a_token_is_renewed_before_it_expires(rig, issuer):
    await serve(rig, issuer, oauth(), "2026-07-28")
    for pause, tokens in [(0, 1), (3500, 1), (80, 2)]:
        await rig.clock.advance(pause)
        assert ((await rig.modern().call("hello")).text, len(issuer.forms)) == ("hello", tokens)


@each_server
@each_client
@pytest.mark.parametrize("grant", ["client_credentials", "token_exchange"])
@pytest.mark.parametrize("ending", ["expires", "is revoked"])
async def test_a_token_that_ends_while_a_question_waits(rig, issuer, era, revision, grant, ending):
    settings = issuer.settings() | oauth(grant) | {"timeouts.park": "2h", "timeouts.silence": "2h"}
    server = await serve(rig, issuer, settings, revision)
    client = await connect(rig, era, issuer.headers(life=10_000))
    if era == "modern":
        asked = await client.call("deploy")
    else:
        question = await (reply := await client.open("tools/call", {"name": "deploy"})).next()
    if ending == "expires":
        await rig.clock.advance(3601)
    else:
        issuer.access.clear()
    if era == "modern":
        reply = await client.retry(asked, YES)
    else:
        await client.answer(question, accept(answer="yes"))
        reply = await reply.end()
    assert (reply.text, len(issuer.forms)) == ("yes", 2)
    assert server.runs["deploy"] == (1 if revision == LEGACY else 2)  # a modern call has a request for each round


async def test_a_server_that_wants_another_audience_is_not_asked_for_ever(rig, issuer):
    server = await serve(rig, issuer, oauth() | {"upstream.era": "modern"}, "2026-07-28")
    issuer.resource = "api://another"
    reply = await rig.modern().call("hello")
    assert (failure(reply), len(issuer.forms)) == ((502, "upstream_credentials"), 1)
    assert "audience" in reply.error["message"] and "WWW-Authenticate" not in reply.headers
    await rig.serve(server, oauth(resource="api://another"))
    assert (await rig.modern().call("hello")).text == "hello"


@pytest.mark.parametrize(("scopes", "outcome"), [([], "hello"), (["read"], None)])
async def test_more_scopes_are_asked_for_unless_the_operator_listed_them(rig, issuer, scopes, outcome):
    server = await serve(rig, issuer, oauth(scopes=scopes))
    issuer.needs["hello"] = "write"
    reply = await rig.modern().call("hello")
    if outcome:
        assert (reply.text, issuer.forms[-1]["scope"], server.runs["hello"]) == (outcome, "read write", 1)
    else:
        assert (failure(reply), len(issuer.forms)) == ((502, "upstream_credentials"), 1)
        assert "write" in reply.error["message"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda form: web.Response(status=503), "HTTP 503"),
        (lambda form: web.Response(text="<html>"), "no access token"),
        (lambda form: web.json_response({"error": "bad_scope"}), "bad_scope"),
        (lambda form: web.json_response({"access_token": "a\r\nb: c"}), "no access token"),
        (lambda form: web.json_response({"access_token": "a", "token_type": "DPoP"}), "no bearer token"),
        (lambda form: web.Response(status=307, headers={"Location": "/jwks"}), "HTTP 307"),
    ],
)
async def test_an_issuer_that_gives_no_token_delivers_nothing_and_is_asked_again(rig, issuer, answer, cause):
    server = await serve(rig, issuer, oauth())
    issuer.token_answer = answer
    reply = await rig.modern().call("hello")
    assert (failure(reply), server.runs["hello"]) == ((502, "token_unavailable"), 0)
    assert cause in reply.error["message"]
    issuer.token_answer = None
    assert (await rig.modern().call("hello")).text == "hello"


@each_server
@each_client
async def test_the_server_sees_each_user_and_never_their_own_token(rig, issuer, era, revision):
    server = await serve(rig, issuer, issuer.settings() | oauth("token_exchange"), revision)
    issuer.resource_metadata = {"authorization_servers": [server.url]}  # which must not get the users' tokens
    own = {user: issuer.token(user) for user in ("alice", "bob")}
    clients = {user: await connect(rig, era, {"Authorization": f"Bearer {token}"}) for user, token in own.items()}
    for user in ("alice", "bob", "alice"):
        assert (await clients[user].call("hello")).text == "hello"
    assert [facts["subject"] for facts in issuer.callers] == ["alice", "bob", "alice"]
    assert [(form["grant_type"], form["subject_token"]) for form in issuer.forms] == [
        (EXCHANGE, t) for t in own.values()
    ]
    assert not [token for token in own.values() if token in str(server.received)]


async def test_a_users_other_token_is_exchanged_by_itself(rig, issuer):
    """It may have fewer rights than the first."""
    await serve(rig, issuer, issuer.settings() | oauth("token_exchange"))
    for scope in ("read write", "read"):
        await rig.modern(headers=issuer.headers(scope=scope)).call("hello")
    assert len(issuer.forms) == 2


async def test_an_exchange_that_fails_never_falls_back_to_the_users_token(rig, issuer):
    server = await serve(rig, issuer, issuer.settings() | oauth("token_exchange"))
    client = rig.modern(headers={"Authorization": f"Bearer {(token := issuer.token())}"})
    issuer.token_answer = lambda form: web.json_response({"access_token": form["subject_token"]})
    assert failure(await client.call("hello")) == (502, "token_unavailable")
    refusal = {"error": "invalid_grant", "error_description": f"{token} is revoked"}
    issuer.token_answer = lambda form: web.json_response(refusal, status=400)
    reply = await client.call("hello")
    assert (reply.status, 'error="invalid_token"' in reply.headers["WWW-Authenticate"]) == (401, True)
    assert token[:40] not in reply.error["message"] + str(server.received)


@pytest.mark.parametrize("grant", ["client_credentials", "token_exchange"])
async def test_a_token_that_the_server_echoes_is_not_recorded(rig, issuer, tmp_path, grant):
    server = await serve(rig, issuer, issuer.settings() | oauth(grant) | {"record.file": tmp_path / "calls"})

    @server.tool
    async def echo(turn):
        return text(f"You sent {turn.request.headers['Authorization']}.")

    await rig.modern(headers=issuer.headers()).call("echo")
    await rig.stack.aclose()
    [token], recording = issuer.access, (tmp_path / "calls").read_text()
    assert "You sent" in recording and token not in recording


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (oauth(client_secret=None), "needs client_secret"),
        ({"upstream.oauth": {"grant": "token_exchange"}}, "give client_id"),
        ({"upstream.oauth": {"token_url": "https://issuer.test/token"}}, "give grant"),
        (oauth(token_url="http://issuer.test/token"), "unencrypted"),
        (oauth() | {"upstream.headers": {"authorization": "x"}}, "oauth makes the Authorization header"),
        (oauth() | {"upstream.url": None, "upstream.command": [CLIENT_ID]}, "oauth is for a url"),
        ({"upstream.oauth.redirect_url": "http://example.test:80/"}, "on loopback"),
        (oauth("token_exchange"), "set auth.mode to jwt"),
        (oauth() | {"listen": "0.0.0.0:8080"}, "anyone who reaches"),
    ],
)
def test_settings_that_cannot_work_stop_the_start(flags, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        build_authenticator(load_settings({"upstream.url": "https://server.test"} | flags, {}), "default", Clock())
    assert CLIENT_SECRET not in str(caught.value)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"token_url": "{closed}/token"}, "cannot reach {closed}: connection refused."),
        ({"issuer": "{closed}"}, "oauth-authorization-server: connection refused"),
        ({"token_url": "{issuer}/oauth/token?key=hunter2"}, "HTTP 404 at {issuer}/oauth/token."),
        ({"client_secret": "wrong"}, "Check upstream.oauth.client_id and upstream.oauth.client_secret"),
    ],
)
async def test_a_mistake_in_the_settings_is_named(rig, issuer, mistake, cause):
    places = {"closed": f"http://127.0.0.1:{free_port()}", "issuer": issuer.url}
    oauth = {"grant": "client_credentials", **CONFIDENTIAL} | {n: v.format(**places) for n, v in mistake.items()}
    await rig.serve(issuer.guard(await tool_server(rig, LEGACY)), {"upstream.oauth": oauth})
    assert cause.format(**places) in (await rig.modern().call("hello")).error["message"]
