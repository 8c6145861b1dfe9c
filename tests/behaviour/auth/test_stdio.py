"""Routes where nothing upstream checks the client."""

import pytest

from gateway.auth.authenticator import build_authenticator
from gateway.config.load import load_settings
from gateway.config.values import ConfigError
from gateway.core.clock import Clock
from tests.behaviour.auth.parts import AS_ALICE, CHILD, KEYS, open_old_stream

MAPPED = {"auth.header_env": {"X-User-Token": "USER_TOKEN"}}
STDIO, HTTP = {"upstream.command": ["server"]}, {"upstream.url": "http://127.0.0.1:1/mcp"}
LENDING = HTTP | {"upstream.headers": {"Authorization": "Bearer own"}}
JWT = {"auth.mode": "jwt", "auth.jwt": {"issuer": "https://issuer.example.com", "audience": "mcp"}}

each_mode = pytest.mark.parametrize("settings", [{}, KEYS], ids=["forward", "keys"])


async def child_of(client):
    return (await client.call("show")).result["structuredContent"]


@each_mode
async def test_each_value_of_a_header_has_its_own_child(rig, settings):
    await rig.serve(CHILD, settings | MAPPED)
    values = [{"X-User-Token": "one"}, {"X-User-Token": "$(two); é"}, {}, {"X-User-Token": "one"}]
    seen = [await child_of(rig.modern(headers=AS_ALICE | value)) for value in values]
    assert [child["token"] for child in seen] == ["one", "$(two); é", None, "one"]
    assert len({child["pid"] for child in seen}) == 3


@each_mode
async def test_a_session_cannot_be_used_with_other_variables(rig, settings):
    await rig.serve(CHILD, settings | MAPPED)
    headers = AS_ALICE | {"X-User-Token": "one"}
    client = await rig.legacy(headers=headers)
    assert (await child_of(client))["token"] == "one"
    for value in ("two", None):
        assert (await client.call("show", headers={"X-User-Token": value})).status == 404
    stream, url = await open_old_stream(rig, headers)
    assert (await rig.http.post(url, json={}, headers=headers | {"X-User-Token": "two"})).status == 404
    stream.close()


async def test_a_child_gets_a_bare_token_and_the_gateways_own_secret(rig, tmp_path):
    (file := tmp_path / "token").write_text("own\n")
    own = {"upstream.credentials": {"OWN_TOKEN": {"file": file}}}
    await rig.serve(CHILD, own | {"auth.header_env": {"Authorization": "USER_TOKEN"}})
    child = await child_of(rig.modern(headers={"Authorization": "Bearer mine"}))
    assert (child["token"], child["own"]) == ("mine", "own")


def start_off_loopback(settings):
    """Nothing listens: the check comes before the socket."""
    return build_authenticator(load_settings({"listen": "0.0.0.0:8080"} | settings, {}), "default", Clock())


@pytest.mark.parametrize("target", [STDIO, LENDING], ids=["stdio", "own credentials"])
@pytest.mark.parametrize("remedy", [KEYS, JWT, {"auth.allow_unauthenticated": True}], ids=["keys", "jwt", "waiver"])
def test_an_unchecked_route_starts_off_loopback_only_with_a_remedy(target, remedy):
    with pytest.raises(ConfigError, match=r"Set auth\.mode to jwt or keys"):
        start_off_loopback(target)
    assert start_off_loopback(target | remedy)


def test_a_server_that_sees_the_clients_credentials_needs_no_remedy():
    assert start_off_loopback(HTTP | {"upstream.headers": {"X-Via": "gateway"}})


@pytest.mark.parametrize(("mode", "header"), [(JWT, "Authorization"), (KEYS, "X-API-Key")])
def test_the_clients_credential_for_the_gateway_cannot_become_a_variable(mode, header):
    with pytest.raises(ConfigError, match="never passes on"):
        start_off_loopback(STDIO | mode | {"auth.header_env": {header: "USER_TOKEN"}})
