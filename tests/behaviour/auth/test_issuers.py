"""The recipes for real issuers, against a stand-in that writes their claims. tests/system/deploy has Kubernetes."""

import pytest
from aiohttp import web

from gateway.config.values import ConfigError
from tests.behaviour.auth.issuer import AUDIENCE, Issuer, public_jwk
from tests.behaviour.auth.parts import address, connect, each_client, tool_server
from tests.support.recipes import issuer_recipe, rule_requiring

OPENID = "/.well-known/openid-configuration"


class OpenIdIssuer(Issuer):
    """It has a path, RSA keys and only OpenID metadata. `answers` replaces the response at a path."""

    def __init__(self, clock, path=""):
        super().__init__(clock)
        self.path, self.answers, self.credentials = path, {}, []
        self.published = [public_jwk("RS256", "one")]

    def token(self, *arguments, **claims):
        return super().token(*arguments, algorithm="RS256", iss=self.url + self.path, **claims)

    async def _serve(self, request):
        self.credentials.append(request.headers.get("Authorization"))
        if request.path in self.answers:
            return self.answers[request.path]()
        if request.path == self.path + OPENID:
            return web.json_response({"issuer": self.url + self.path, "jwks_uri": f"{self.url}/jwks"})
        return web.json_response({"keys": self.published}) if request.path == "/jwks" else web.Response(status=404)


async def start_issuer(rig, path=""):
    return await rig.stack.enter_async_context(OpenIdIssuer(rig.clock, path))


def asked_for(reply):
    return reply.headers["WWW-Authenticate"].partition('scope="')[2].rstrip('"')


RECIPES = {
    "Entra ID": {
        "origin": "https://login.microsoftonline.com",
        "path": "/TENANT_ID/v2.0",
        "claims": {"aud": "APP_CLIENT_ID", "oid": "5f1c", "scp": "mcp"},
        "asks": "api://APP_CLIENT_ID/mcp",
        "role": ("Deployer", {"roles": ["Deployer"]}, ""),
    },
    "Cognito": {
        "origin": "https://cognito-idp.REGION.amazonaws.com",
        "path": "/POOL_ID",
        "claims": {"aud": None, "client_id": "APP_CLIENT_ID", "token_use": "access", "scope": "openid gateway/mcp"},
        "asks": "gateway/mcp",
        "role": ("deploy", {"cognito:groups": ["staff", "deployers"]}, ""),
    },
    "Keycloak": {
        "origin": "https://keycloak.example.com",
        "path": "/realms/REALM",
        "claims": {"aud": [AUDIENCE, "account"], "scope": "profile mcp", "realm_access": {"roles": ["offline_access"]}},
        "asks": "mcp",
        "role": ("deployer", {"realm_access": {"roles": ["deployer"]}}, "roles"),
    },
    "Okta": {
        "origin": "https://ORG.okta.com",
        "path": "/oauth2/default",
        "claims": {"aud": "api://default", "scp": ["mcp"], "groups": ["Everyone"]},
        "asks": "mcp",
        "role": ("deploy", {"groups": ["Everyone", "Release Managers"]}, ""),
    },
}


@pytest.mark.parametrize("name", RECIPES)
async def test_a_recipe_lets_the_issuers_tokens_in_and_its_roles_satisfy_a_rule(rig, tmp_path, name):
    recipe = RECIPES[name]
    (role, role_claims, role_asks), claims = recipe["role"], recipe["claims"]
    issuer, server = await start_issuer(rig, recipe["path"]), await tool_server(rig)
    config = issuer_recipe(name, tmp_path, {recipe["origin"]: issuer.url})
    await rig.serve(server, {"public_url": AUDIENCE, "rules": rule_requiring(role, "hello", tmp_path)}, config=config)

    reply = await rig.modern().request("tools/list")
    assert (reply.status, asked_for(reply)) == (401, recipe["asks"])
    async with rig.http.get(address(rig, "/.well-known/oauth-protected-resource/mcp")) as response:
        assert (await response.json())["scopes_supported"] == [recipe["asks"]]
    reply = await rig.modern(headers=issuer.headers(**claims | {"scope": None, "scp": None})).request("tools/list")
    assert (reply.status, asked_for(reply)) == (403, recipe["asks"])
    foreign = issuer.headers(**claims | {"aud": "other", "client_id": "other"})
    assert (await rig.modern(headers=foreign).request("tools/list")).status == 401

    client = rig.modern(headers=issuer.headers(**claims))
    assert (await client.request("tools/list")).status == 200
    reply = await client.call("hello")
    assert (reply.status, asked_for(reply), server.runs["hello"]) == (403, role_asks, 0)
    assert (await client.call("hello", headers=issuer.headers(**claims | role_claims))).text == "hello"


async def test_a_cognito_id_token_is_refused(rig, tmp_path):
    issuer = await start_issuer(rig, "/POOL_ID")
    config = issuer_recipe("Cognito", tmp_path, {RECIPES["Cognito"]["origin"]: issuer.url})
    await rig.serve(await tool_server(rig), config=config)
    reply = await rig.modern(headers=issuer.headers(aud="APP_CLIENT_ID", token_use="id")).call("hello")
    assert reply.status == 401
    assert "no audience in client_id" in reply.error["message"]


@each_client
async def test_a_rules_scope_is_asked_for_with_the_prefix_and_held_without_it(rig, issuer, tmp_path, era):
    rules = rule_requiring("greet, openid, 'api://other/read'", "hello", tmp_path)
    await rig.serve(await tool_server(rig), issuer.settings() | {"auth.jwt.scope_prefix": "api://a/", "rules": rules})
    client = await connect(rig, era, issuer.headers())
    assert asked_for(await client.call("hello")) == "api://a/greet openid api://other/read"
    assert (await client.call("hello", headers=issuer.headers(scp="greet openid api://other/read"))).text == "hello"


@pytest.mark.parametrize(
    ("path", "claims", "status"),
    [
        ("permissions", {"permissions": ["admins"]}, 200),
        ("groups", {"groups": "admins"}, 200),
        ("https://example.com/roles", {"https://example.com/roles": ["admins"]}, 200),
        ("resource_access.my.app.roles", {"resource_access": {"my": {}, "my.app": {"roles": ["admins"]}}}, 200),
        ("groups", {"groups": "former admins"}, 403),
        ("groups", {"groups": {"admins": False}}, 403),
        ("groups", {"groups": [["admins"], None]}, 403),
        ("groups", {"scope": "admins"}, 403),
        ("realm_access.roles", {"realm_access": "admins"}, 403),
    ],
)
async def test_a_mapped_claim_gives_exactly_its_values(rig, issuer, path, claims, status):
    mapping = {"auth.jwt.scope_claims": path, "auth.jwt.required_scopes": "admins"}
    await rig.serve(await tool_server(rig), issuer.settings() | mapping)
    assert (await rig.modern(headers=issuer.headers(**claims)).call("hello")).status == status


async def test_the_subject_claim_tells_callers_apart(rig, issuer):
    await rig.serve(await tool_server(rig), issuer.settings() | {"auth.jwt.subject_claim": "oid"})
    client = await rig.legacy(headers=issuer.headers("one", oid="alice"))
    assert (await client.call("hello", headers=issuer.headers("two", oid="alice"))).status == 200
    assert (await client.call("hello", headers=issuer.headers("one", oid="bob"))).status == 404
    assert "no subject in oid" in (await client.call("hello", headers=issuer.headers())).error["message"]


@pytest.mark.parametrize(
    ("path", "answer", "cause"),
    [
        ("/jwks", lambda: web.Response(status=406), "/jwks: it answered HTTP 406"),
        ("/jwks", lambda: web.Response(text="<html>"), "/jwks: it answered HTTP 200, but not with a JSON object"),
        ("/jwks", lambda: web.json_response({}), "/jwks: there is no key set"),
        (OPENID, lambda: web.Response(status=403), f"{OPENID}: it answered HTTP 403"),
        (OPENID, lambda: web.json_response({"issuer": "urn:other"}), "its issuer is 'urn:other'"),
    ],
)
async def test_a_failed_fetch_says_what_was_seen(rig, path, answer, cause):
    issuer = await start_issuer(rig)
    issuer.answers[path] = answer
    await rig.serve(await tool_server(rig), issuer.settings())
    reply = await rig.modern(headers=issuer.headers()).call("hello")
    assert reply.status == 503
    assert cause in reply.error["message"]


async def test_a_fault_at_the_oauth_address_does_not_hide_the_openid_metadata(rig):
    issuer = await start_issuer(rig)
    issuer.answers["/.well-known/oauth-authorization-server"] = lambda: web.Response(status=500)
    await rig.serve(await tool_server(rig), issuer.settings())
    assert (await rig.modern(headers=issuer.headers()).call("hello")).text == "hello"


async def test_the_token_file_is_read_anew_and_stays_at_the_issuers_origin(rig, tmp_path):
    issuer, bucket = await start_issuer(rig), await start_issuer(rig)
    issuer.answers[OPENID] = lambda: web.json_response({"issuer": issuer.url, "jwks_uri": f"{bucket.url}/jwks"})
    (file := tmp_path / "token").write_text("old\n")
    await rig.serve(await tool_server(rig), issuer.settings() | {"auth.jwt.token_file": file})
    file.write_text("new\n")
    assert (await rig.modern(headers=issuer.headers()).call("hello")).text == "hello"
    assert (set(issuer.credentials), bucket.credentials) == ({"Bearer new"}, [None])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"auth.jwt.audience_claim": "client_id"}, "give audience"),
        ({"auth.jwt.scope_prefix": "a b"}, "one prefix"),
        ({"auth.jwt.token_file": "missing"}, r"auth\.jwt\.token_file: cannot read"),
    ],
)
async def test_settings_that_cannot_work_do_not_start(rig, issuer, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        await rig.serve(await rig.server(), issuer.settings() | settings)
