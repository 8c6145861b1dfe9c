"""Issuers that read the standards in their own way. The hosted ones are stand-ins, written from their manuals."""

import asyncio
import base64
import email.utils
import hashlib
import json
import ssl

import aiohttp
import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from yarl import URL

from gateway.config.load import load_settings
from gateway.config.values import ConfigError
from tests.behaviour.auth.certificates import Authority
from tests.behaviour.auth.issuer import private_key, public_jwk
from tests.behaviour.auth.parts import tool_server
from tests.behaviour.oauth.parts import CLIENT_ID, CONFIDENTIAL, file_of, hello, person, serve
from tests.support.oidc_provider import sign_in_at, start_oidc_provider
from tests.support.scripted_server import MODERN

MACHINE = {"grant": "client_credentials", **CONFIDENTIAL}
BASIC, POST = "client_secret_basic", "client_secret_post"
METHODS = "token_endpoint_auth_methods_supported"


def refusal(error, description=""):
    return web.json_response({"error": error, "error_description": description}, status=400)


def sent_back(request, error, description=""):
    answer = {"error": error, "error_description": description, "state": request.query["state"]}
    return web.Response(status=302, headers={"Location": str(URL(request.query["redirect_uri"]).with_query(answer))})


def pem_of(algorithm):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return private_key(algorithm, "client").private_bytes(*form).decode()


async def follow_pages(rig, desktop, count):
    """Returns the reply to a call for which the person opens `count` pages."""
    call = asyncio.ensure_future(hello(rig))
    for _ in range(count):
        await rig.http.get(await desktop.way_back(rig.http))
    reply = await call
    assert len(desktop.pages) == count
    return reply


@pytest.mark.parametrize("status", [201, 202])
async def test_any_success_with_a_token_is_a_token(rig, issuer, desktop, status):
    issuer.success_status = status
    await serve(rig, issuer)
    assert (await follow_pages(rig, desktop, 1)).text == "hello"


@pytest.mark.parametrize(
    ("listed", "named", "used"),
    [
        ([POST, "none"], None, POST),
        ([POST, "none"], BASIC, POST),
        ([BASIC, "none"], None, BASIC),
        ([BASIC, POST], BASIC, BASIC),
        ([BASIC, POST, "none"], "none", "none"),
        (["none"], None, "none"),
        (None, None, BASIC),
    ],
)
async def test_a_registered_client_uses_one_listed_method(rig, issuer, desktop, listed, named, used):
    issuer.metadata[METHODS] = listed
    issuer.registered = {"client_secret": "given", "token_endpoint_auth_method": named}
    await serve(rig, issuer)
    assert (await follow_pages(rig, desktop, 1)).text == "hello"
    assert issuer.methods_used == [{used} - {"none"}]


async def test_a_configured_client_uses_a_listed_method(rig, issuer):
    issuer.metadata[METHODS], issuer.secret_place = [POST, "none"], "form"
    await serve(rig, issuer, **MACHINE)
    assert ((await hello(rig)).text, issuer.methods_used) == ("hello", [{POST}])


def refuses_the_prompt(request, form):
    return "prompt" in request.query and sent_back(request, "access_denied", "AADSTS90094: admin consent is required")


def refuses_the_scope(request, form):
    return "offline_access" in request.query.get("scope", "") and sent_back(request, "invalid_scope")


def refuses_both_vaguely(request, form):
    return "offline_access" in request.query.get("scope", "") and sent_back(request, "invalid_request")


def refuses_to_register_more(request, form):
    return request.path == "/register" and form["scope"] != "read" and refusal("insufficient_scope")


@pytest.mark.parametrize(
    ("fuss", "pages", "scope"),
    [
        (refuses_the_prompt, 2, "offline_access read"),
        (refuses_the_scope, 2, "read"),
        (refuses_both_vaguely, 3, "read"),
        (refuses_to_register_more, 1, "read"),
    ],
)
async def test_what_the_gateway_adds_never_breaks_a_sign_in(rig, issuer, desktop, fuss, pages, scope):
    issuer.metadata["scopes_supported"], issuer.fuss = ["offline_access"], fuss
    await serve(rig, issuer)
    assert (await follow_pages(rig, desktop, pages)).text == "hello"
    [asked] = issuer.authorizations
    assert (asked["scope"], asked.get("prompt"), len(issuer.registrations)) == (scope, None, 1)


async def test_keycloak_denies_offline_tokens_only_at_its_token_endpoint(rig, issuer, desktop):
    def fuss(request, form):
        is_offline = request.path == "/token" and "offline_access" in issuer.authorizations[-1]["scope"]
        return is_offline and refusal("not_allowed", "Offline tokens not allowed for the user or client")

    issuer.metadata["scopes_supported"], issuer.fuss = ["offline_access"], fuss
    await serve(rig, issuer)
    assert (await follow_pages(rig, desktop, 2)).text == "hello"


async def test_a_person_who_says_no_is_not_asked_again(rig, issuer, desktop):
    issuer.metadata["scopes_supported"] = ["offline_access"]
    issuer.fuss = lambda request, form: request.path == "/authorize" and sent_back(request, "access_denied")
    await serve(rig, issuer)
    assert "access_denied" in (await follow_pages(rig, desktop, 1)).error["message"]


@pytest.mark.parametrize(
    ("members", "metadata", "expected"),
    [
        ({}, {}, {"scope": "offline_access read", "prompt": "consent"}),
        ({}, {"msgraph_host": "graph.test"}, {"scope": "offline_access read", "prompt": None}),
        ({"scopes": "read"}, {}, {"scope": "read", "prompt": None}),
        ({"scopes": "read offline_access"}, {}, {"scope": "offline_access read", "prompt": "consent"}),
        ({"parameters": {"access_type": "offline", "prompt": ""}}, {}, {"access_type": "offline", "prompt": None}),
        ({"parameters": {"max_age": 60, "prompt": "login"}}, {}, {"max_age": "60", "prompt": "login"}),
    ],
)
async def test_the_parameters_of_the_page(rig, issuer, desktop, members, metadata, expected):
    issuer.metadata |= {"scopes_supported": ["offline_access"]} | metadata
    await serve(rig, issuer, **members)
    assert (await follow_pages(rig, desktop, 1)).text == "hello"
    assert {name: issuer.authorizations[0].get(name) for name in expected} == expected


@pytest.mark.parametrize("error", ["invalid_target", "invalid_request", "invalid_grant"])
@pytest.mark.parametrize("wanted", [{"scope"}, {"scope", "resource"}, set()])
async def test_a_refresh_is_tried_each_way_and_the_good_one_is_kept(rig, issuer, desktop, wanted, error):
    await serve(rig, issuer)
    await follow_pages(rig, desktop, 1)
    issuer.fuss = lambda request, form: form.keys() & {"scope", "resource"} != wanted and refusal(error)
    for _ in range(2):
        before = len(issuer.methods_used)
        await rig.clock.advance(3600)
        assert (await hello(rig)).text == "hello"
    assert (len(issuer.methods_used) - before, len(desktop.pages)) == (1, 1)


@pytest.mark.parametrize("name", ["https://login.test/{tenantid}/v2.0", "https://login.test"])
async def test_another_issuers_name_is_refused_and_the_named_settings_work(rig, issuer, desktop, name):
    issuer.metadata["issuer"] = name
    server = await serve(rig, issuer)
    message = (await hello(rig)).error["message"]
    assert f"({issuer.url}) names another issuer ({name})" in message and "upstream.oauth.issuer_alias" in message
    await rig.serve(server, person(issuer=issuer.url, issuer_alias=name))
    assert (await follow_pages(rig, desktop, 1)).text == "hello"
    await rig.clock.advance(3600)
    assert ((await hello(rig)).text, file_of(server.url).read().issuer) == ("hello", issuer.url)


@pytest.mark.parametrize("members", [MACHINE, {}], ids=["machine", "person"])
@pytest.mark.parametrize(("status", "retry_after"), [(429, "seconds"), (503, "date"), (503, None)])
async def test_a_token_serves_through_a_hiccup(rig, issuer, desktop, members, status, retry_after):
    await serve(rig, issuer, **members)
    await follow_pages(rig, desktop, 0 if members else 1)
    await rig.clock.advance(3580)
    pause = {"seconds": "60", "date": email.utils.formatdate(rig.clock.wall() + 60, usegmt=True)}.get(retry_after)
    issuer.token_answer = lambda form: web.Response(status=status, headers={"Retry-After": pause} if pause else {})
    assert [(await hello(rig)).text for _ in range(3)] == ["hello"] * 3
    assert len(issuer.forms) == 2
    await rig.clock.advance(30)
    issuer.token_answer = None
    if pause:
        reply = await hello(rig)
        assert (reply.status, len(issuer.forms)) == (503, 2) and 28 <= int(reply.headers["Retry-After"]) <= 30
        await rig.clock.advance(31)
    assert (await hello(rig)).text == "hello"


async def serve_exchange(rig, issuer, **members):
    exchange = {"upstream.oauth": {"grant": "token_exchange", **CONFIDENTIAL, **members}}
    await rig.serve(issuer.guard(await tool_server(rig)), issuer.settings() | exchange)


@pytest.mark.parametrize("listed", [[BASIC, POST], None])
@pytest.mark.parametrize("error", ["invalid_request", "interaction_required"])
async def test_a_revoked_token_makes_its_caller_sign_in_again(rig, issuer, error, listed):
    issuer.metadata[METHODS], issuer.token_answer = listed, lambda form: refusal(error)
    await serve_exchange(rig, issuer)
    reply = await rig.modern(headers=issuer.headers()).call("hello")
    assert (reply.status, 'error="invalid_token"' in reply.headers["WWW-Authenticate"]) == (401, True)
    assert not listed or issuer.methods_used == [{BASIC}] * 2  # one for each era's handshake


async def test_entras_exchange(rig, issuer):
    await serve_exchange(rig, issuer, on_behalf_of=True, scopes="api://server/.default")
    issuer.access["made"] = {"resource": issuer.resource, "expires": rig.clock.wall() + 60}
    issuer.token_answer = lambda form: web.json_response({"access_token": "made"})
    token = issuer.token()
    assert (await rig.modern(headers={"Authorization": f"Bearer {token}"}).call("hello")).text == "hello"
    grant = {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "requested_token_use": "on_behalf_of"}
    assert issuer.forms == [grant | {"assertion": token, "scope": "api://server/.default"}]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("algorithm", "audience"), [("RS256", "/token"), ("ES256", ""), ("EdDSA", "")])
async def test_a_private_key_signs_for_the_issuer_or_its_token_endpoint(rig, issuer, algorithm, audience):
    def is_the_client(request, form):
        key, checks = private_key(algorithm, "client").public_key(), {"verify_aud": False, "verify_signature": True}
        token = jwt.decode_complete(form["client_assertion"], key, [algorithm], checks, issuer=CLIENT_ID, leeway=1e10)
        return (token["payload"]["aud"], token["header"]["kid"]) == (issuer.url + audience, "one")

    issuer.is_the_client = is_the_client
    key = {"private_key": pem_of(algorithm), "private_key_id": "one"}
    await serve(rig, issuer, grant="client_credentials", client_id=CLIENT_ID, **key)
    assert (await hello(rig)).text == "hello"


async def test_a_certificate_beside_the_key_is_named_by_its_thumbprint(rig, issuer, tmp_path):
    certificate, key = (file.read_text() for file in Authority(tmp_path).issue("client").values())
    issuer.is_the_client = lambda request, form: True
    await serve(rig, issuer, grant="client_credentials", client_id=CLIENT_ID, private_key=certificate + key)
    assert (await hello(rig)).text == "hello"
    thumbprint = jwt.get_unverified_header(issuer.forms[0]["client_assertion"])["x5t#S256"]
    assert base64.urlsafe_b64decode(thumbprint + "=") == hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).digest()


async def test_a_missing_scope_is_not_hidden_by_the_other_eras_refusal(rig, issuer):
    server = await serve(rig, issuer, MODERN, **MACHINE, scopes="read")
    guard = server.intercept

    async def intercept(request, message):
        if message and message.get("method") == "server/discover":
            challenge = 'Bearer error="insufficient_scope", scope="mcp:use"'
            return web.Response(status=403, headers={"WWW-Authenticate": challenge})
        return await guard(request, message)

    server.intercept = intercept
    assert "wants scopes (mcp:use)" in (await hello(rig)).error["message"]


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        ("invalid_scope", "upstream.oauth.scopes"),
        ("invalid_target", "upstream.oauth.resource"),
        ("unauthorized_client", "upstream.oauth.grant"),
        ("unsupported_grant_type", "upstream.oauth.grant"),
        ("invalid_client", "upstream.oauth.client_secret"),
    ],
)
async def test_a_refusal_names_its_cure(rig, issuer, error, cure):
    issuer.token_answer = lambda form: refusal(error)
    await serve(rig, issuer, **MACHINE)
    assert cure in (await hello(rig)).error["message"]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"parameters": {"state": "fixed"}}, "makes state itself"),
        ({"issuer_alias": "https://login.test"}, "needs issuer"),
        (MACHINE | {"private_key": "a key"}, "not both"),
        (MACHINE | {"on_behalf_of": True}, "needs the grant token_exchange"),
        ({"grant": "jwt_bearer", "client_id": "a"}, "needs assertion"),
        ({"grant": "jwt_bearer", "client_id": "a", "assertion": "a.b.c"}, "give issuer"),
    ],
)
def test_settings_that_cannot_work_are_refused(members, cause):
    with pytest.raises(ConfigError, match=cause):
        load_settings({"upstream.url": "http://127.0.0.1:1/mcp", "upstream.oauth": members}, {}, None)


async def test_text_that_is_no_key_stops_the_start(rig, issuer):
    with pytest.raises(ConfigError, match="private_key must be an unencrypted"):
        await serve(rig, issuer, grant="client_credentials", client_id="a", private_key="a secret")


async def guarded_by(rig, provider):
    """A server that takes the provider's tokens if they are meant for it. It returns the server and those tokens."""
    server, tokens = await tool_server(rig), set()

    async def intercept(request, message):
        if request.method == "GET" and request.path.startswith("/.well-known/"):
            document = {"resource": server.url, "authorization_servers": [provider], "scopes_supported": ["read"]}
            return web.json_response(document)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not token or json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["aud"] != server.url:
            return web.Response(status=401)
        tokens.add(token)
        return None

    server.intercept = intercept
    return server, tokens


@pytest.mark.slow
async def test_a_certified_provider_gives_a_refresh_token_and_takes_a_private_key(rig, desktop, start_process):
    machine = {"client_id": "machine", "grant_types": ["client_credentials"], "redirect_uris": [], "response_types": []}
    machine |= {"token_endpoint_auth_method": "private_key_jwt", "jwks": {"keys": [public_jwk("ES256", "client")]}}
    provider = start_oidc_provider(start_process, clients=[machine])
    server, tokens = await guarded_by(rig, provider)
    key = {"grant": "client_credentials", "client_id": "machine", "private_key": pem_of("ES256")}
    await rig.serve(server, {"upstream.oauth": key})
    assert ((await hello(rig)).text, len(tokens)) == ("hello", 1)

    await rig.serve(server, {"upstream.oauth": {"open_browser": True}})
    call = asyncio.ensure_future(hello(rig))
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as browser:
        assert (await sign_in_at(browser, await desktop.next_page())).status == 200
    assert (await call).text == "hello"
    await rig.clock.advance(3600)
    assert ((await hello(rig)).text, len(tokens), len(desktop.pages)) == ("hello", 3, 1)
