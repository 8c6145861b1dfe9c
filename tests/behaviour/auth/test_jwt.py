"""Tokens that the gateway verifies by JWKS."""

import asyncio
import subprocess
import sys

import jwt
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa

from gateway.config.values import ConfigError
from tests.behaviour.auth.issuer import AUDIENCE, bearer, public_jwk
from tests.behaviour.auth.parts import YES, connect, each_client, each_server, tool_server
from tests.support.scripted_clients import accept, until

pytestmark = pytest.mark.slow

METADATA = 'resource_metadata="https://mcp.example.com/.well-known/oauth-protected-resource/mcp"'


@pytest.fixture
async def server(rig, issuer):
    await rig.serve(server := await tool_server(rig), issuer.settings())
    return server


async def status(rig, headers):
    return (await rig.modern(headers=headers).call("hello")).status


@each_server
@each_client
async def test_a_good_token_passes_and_stays_at_the_gateway(rig, issuer, era, revision):
    await rig.serve(server := await tool_server(rig, revision), issuer.settings())
    assert (await (await connect(rig, era, issuer.headers())).call("hello")).text == "hello"
    assert not [item for item in server.received if "Authorization" in item.headers]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Basic YTpi"}, {"Authorization": "Bearer"}])
async def test_no_token_gets_a_challenge_with_no_error(rig, server, headers):
    reply = await rig.modern(headers=headers).call("hello")
    assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, f"Bearer {METADATA}")
    assert not server.received


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"life": -31}, "expired"),
        ({"exp": None}, "exp is missing"),
        ({"exp": "soon"}, "not numbers"),
        ({"exp": 10**400}, "not numbers"),
        ({"exp": float("nan")}, "not numbers"),
        ({"nbf": 2**40}, "not valid yet"),
        ({"iss": "https://other.example.com"}, "issuer"),
        ({"aud": "https://other.example.com/mcp"}, "audience"),
        ({"aud": None}, "audience"),
        ({"aud": [{"a": 1}]}, "audience"),
        ({"sub": None}, "subject"),
        ({"key": "other"}, "no key"),
        ({"key": "other", "header": {"kid": "one"}}, "no key"),
        ({"algorithm": "RS256"}, "no key"),
        ({"algorithm": "RS512"}, "algorithm"),
    ],
)
async def test_a_bad_token_is_refused_with_its_cause(rig, issuer, server, options, cause):
    token = issuer.token(**options)
    reply = await rig.modern(headers=bearer(token)).call("hello")
    assert reply.status == 401
    assert cause in reply.error["message"]
    assert reply.headers["WWW-Authenticate"].startswith(f'Bearer {METADATA}, error="invalid_token"')
    assert token not in str(reply.raw) + str(reply.headers)
    assert not server.received


async def test_unsigned_symmetric_and_malformed_tokens_are_refused(rig, issuer, server):
    claims = jwt.decode(good := issuer.token(), options={"verify_signature": False})
    issuer.published.append({"kty": "oct", "k": "c3Nz" * 16, "kid": "shared"})
    symmetric = jwt.encode(claims, b"s" * 48, "HS256", {"kid": "shared"})
    unsigned = good.rpartition(".")[0] + "."
    for token in (jwt.encode(claims, None, "none"), symmetric, unsigned, "opaque", "a.b.c", "é.é.é", "W10.W10.W10"):
        assert await status(rig, bearer(token)) == 401
    assert not server.received


@pytest.mark.parametrize("algorithm", ["RS256", "PS256", "ES256", "EdDSA"])
@pytest.mark.parametrize("header", [None, {}], ids=["key id", "no key id"])
async def test_each_default_algorithm_works_beside_broken_keys(rig, issuer, server, algorithm, header):
    issuer.published += ["junk", {"kty": "RSA"}, {"kty": "EC", "crv": "P-256", "x": 1}, public_jwk(algorithm, "two")]
    headers = issuer.headers(key="two", algorithm=algorithm, header=header, aud=["other", AUDIENCE])
    assert await status(rig, headers) == 200


async def test_a_remembered_token_still_expires(rig, issuer, server):
    headers = issuer.headers(life=60)
    assert await status(rig, headers) == 200
    await rig.clock.advance(89)
    assert await status(rig, headers) == 200
    await rig.clock.advance(2)
    assert await status(rig, headers) == 401


async def test_a_new_key_works_at_once_and_a_withdrawn_one_stops(rig, issuer, server):
    old = issuer.headers()
    assert await status(rig, old) == 200
    issuer.published.append(public_jwk("ES256", "two"))
    assert await status(rig, issuer.headers(key="two")) == 200
    assert await status(rig, old) == 200
    del issuer.published[0]
    await rig.clock.advance(600)
    assert await status(rig, old) == 401


async def test_made_up_key_ids_do_not_hammer_the_issuer(rig, issuer, server):
    tokens = [issuer.headers(key="other", header={"kid": f"k{number}"}) for number in range(40)]
    assert set(await asyncio.gather(*(status(rig, headers) for headers in tokens))) == {401}
    assert issuer.fetches == 2


async def test_known_keys_outlast_an_outage_up_to_max_stale(rig, issuer, server):
    assert await status(rig, issuer.headers()) == 200
    issuer.is_down = True
    await rig.clock.advance(3600)
    assert await status(rig, issuer.headers("bob")) == 200
    assert await status(rig, issuer.headers(key="two")) == 503
    await rig.clock.advance(86_400)
    reply = await rig.modern(headers=issuer.headers()).call("hello")
    assert (reply.status, reply.headers["Retry-After"], reply.error["data"]["reason"]) == (503, "5", "jwks_unavailable")
    issuer.is_down = False
    await rig.clock.advance(5)
    assert await status(rig, issuer.headers()) == 200


async def test_keys_are_refreshed_while_in_use(rig, issuer, server):
    assert await status(rig, issuer.headers()) == 200
    await rig.clock.advance(301)
    assert await status(rig, issuer.headers()) == 200
    await until(lambda: issuer.fetches == 2)


@pytest.mark.parametrize("claims", [{"scope": "mcp other"}, {"scp": ["mcp"]}, {"scp": "mcp"}])
async def test_required_scopes(rig, issuer, claims):
    await rig.serve(await tool_server(rig), issuer.settings() | {"auth.jwt.required_scopes": "mcp"})
    assert await status(rig, issuer.headers(**claims)) == 200
    reply = await rig.modern(headers=issuer.headers(scope="mcp:other")).call("hello")
    assert reply.status == 403
    assert reply.headers["WWW-Authenticate"] == f'Bearer {METADATA}, error="insufficient_scope", scope="mcp"'


@each_client
async def test_a_rule_that_requires_a_scope_lets_the_client_step_up(rig, issuer, era, tmp_path):
    (rules := tmp_path / "rules.yaml").write_text("version: 1\nrules:\n  - {match: {tool: hello}, scopes: [greet]}\n")
    await rig.serve(server := await tool_server(rig), issuer.settings() | {"rules": rules})
    client = await connect(rig, era, issuer.headers())
    reply = await client.call("hello")
    assert (reply.status, server.runs["hello"]) == (403, 0)
    assert reply.headers["WWW-Authenticate"] == f'Bearer {METADATA}, error="insufficient_scope", scope="greet"'
    assert (await client.call("hello", headers=issuer.headers(scope="greet"))).text == "hello"


@each_server
@pytest.mark.parametrize("mode", ["jwt", "forward"])
async def test_a_token_refreshed_between_rounds_finishes_its_call(rig, issuer, mode, revision):
    await rig.serve(server := await tool_server(rig, revision), issuer.settings(mode))
    first, second = issuer.headers(life=60), issuer.headers()
    asked = await rig.modern(headers=first).call("deploy")
    await rig.clock.advance(120)
    assert (await rig.modern(headers=first).retry(asked, YES)).status == 401
    assert (await rig.modern(headers=second).retry(asked, YES)).text == "yes"
    last = [item for item in server.received if b'"yes"' in item.raw]
    assert [item.headers.get("Authorization") for item in last] == [second["Authorization"] if mode != "jwt" else None]


@each_server
@pytest.mark.parametrize("mode", ["jwt", "forward"])
async def test_a_legacy_session_outlives_its_token(rig, issuer, mode, revision):
    await rig.serve(await tool_server(rig, revision), issuer.settings(mode))
    client = await rig.legacy(headers=issuer.headers(life=60))
    reply = await client.open("tools/call", {"name": "deploy"})
    question = await reply.next()
    await rig.clock.advance(120)
    assert (await client.answer(question, accept(answer="yes"))).status == 401
    assert (await client.answer(question, accept(answer="yes"), issuer.headers())).status == 202
    assert (await reply.end()).text == "yes"


async def test_in_forward_mode_the_server_keeps_the_last_word(rig, issuer):
    await rig.serve(server := await tool_server(rig), issuer.settings("forward"))
    client = rig.modern(headers=issuer.headers())
    assert (await client.request("server/discover")).status == 200

    async def revoked(request, message):
        return web.Response(status=401)

    server.intercept = revoked
    assert (await client.request("server/discover")).status == 401


async def test_the_audience_never_comes_from_the_host_header(rig, issuer):
    with pytest.raises(ConfigError, match=r"--public-url or auth\.jwt\.audience"):
        await rig.serve(await tool_server(rig), issuer.settings() | {"public_url": None})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"auth.mode": "jwt"}, "needs jwt.issuer"),
        ({"auth.jwt.issuer": "http://issuer.example.com"}, "use https://"),
        ({"auth.jwt.issuer": "issuer"}, "give jwks_url"),
        ({"auth.jwt.issuer": "https://issuer.example.com", "auth.jwt.algorithms": "HS256"}, "public-key algorithms"),
        ({"auth.forward_headers": "Mcp-Session-Id"}, "sets Mcp-Session-Id itself"),
    ],
)
async def test_unsafe_settings_do_not_start(rig, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        await rig.serve(await rig.server(), settings)


def test_the_jwt_library_is_not_imported_unless_configured():
    subprocess.run([sys.executable, "-c", "import sys, gateway.app; assert 'joserfc' not in sys.modules"], check=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("algorithm", ["EdDSA", "RS256"])
async def test_long_and_private_headers_and_odd_keys_pass_with_no_warning(rig, issuer, algorithm):
    short = jwt.get_algorithm_by_name("RS256").to_jwk(rsa.generate_private_key(65537, 1024).public_key(), as_dict=True)
    issuer.published = [short, public_jwk(algorithm, "one") | {"key_ops": ["sign"], "x5u": "urn:none"}]
    await rig.serve(await tool_server(rig), issuer.settings())
    header = {"kid": "one", "nonce": "entra", "x5c": ["A" * 2000]}
    assert (await rig.modern(headers=issuer.headers(algorithm=algorithm, header=header)).call("hello")).text == "hello"
