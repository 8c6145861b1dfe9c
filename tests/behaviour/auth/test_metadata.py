"""Protected-resource metadata, and the challenges that name it."""

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.auth.challenges import metadata_url_in, naming_metadata
from tests.behaviour.auth.parts import KEYS, address, routes_file

WELL_KNOWN = "/.well-known/oauth-protected-resource"
PUBLIC = {"public_url": "https://mcp.example.com"}
THEIRS = {"resource": "http://inner/mcp", "authorization_servers": ["https://id.example.com"], "x-more": 1}


async def protected_server(rig, path, document=THEIRS, named=None):
    server = await rig.server()

    async def intercept(request, message):
        if request.path == path:
            return web.json_response(document | {"signed_metadata": "a.b.c"})
        if request.path != "/mcp":
            return web.Response(status=404)
        return web.Response(status=401, headers={"WWW-Authenticate": f'Bearer resource_metadata="{named}"'})

    server.intercept = intercept
    return server


async def fetch(rig, path, **headers):
    async with rig.http.get(address(rig, path), headers=headers) as response:
        assert response.status == 200, await response.text()
        return await response.json()


@pytest.mark.parametrize("theirs", [WELL_KNOWN, f"{WELL_KNOWN}/mcp"])
@pytest.mark.parametrize(("suffix", "resource"), [("", "/mcp"), ("/mcp", "/mcp"), ("/sse", "/sse")])
async def test_the_servers_metadata_names_the_public_url(rig, theirs, suffix, resource):
    await rig.serve(server := await protected_server(rig, theirs), PUBLIC)
    document = await fetch(rig, WELL_KNOWN + suffix, Authorization="Bearer mine")
    assert document == THEIRS | {"resource": f"https://mcp.example.com{resource}"}
    assert not [item for item in server.received if "Authorization" in item.headers]


async def test_without_a_public_url_it_names_the_address_that_the_client_used(rig):
    await rig.serve(await protected_server(rig, WELL_KNOWN))
    assert (await fetch(rig, WELL_KNOWN, Host="localhost:9"))["resource"] == "http://localhost:9/mcp"


async def test_a_challenge_tells_the_path_but_never_the_host(rig):
    elsewhere = await rig.server()
    await rig.serve(await protected_server(rig, "/odd", named=f"http://127.0.0.1:{elsewhere.port}/odd"), PUBLIC)
    assert (await rig.http.get(address(rig, WELL_KNOWN))).status == 404
    assert (await rig.modern().call("any")).status == 401
    assert (await fetch(rig, WELL_KNOWN))["x-more"] == 1
    assert not elsewhere.received


async def test_a_server_that_is_its_own_authorization_server(rig):
    own = {"issuer": "https://old.example.com"}
    await rig.serve(await protected_server(rig, "/.well-known/oauth-authorization-server", own))
    assert (await fetch(rig, WELL_KNOWN))["authorization_servers"] == ["https://old.example.com"]


async def test_the_metadata_is_kept_and_outlasts_the_server(rig):
    await rig.serve(server := await protected_server(rig, f"{WELL_KNOWN}/mcp"))
    first = await fetch(rig, WELL_KNOWN)
    assert (await fetch(rig, WELL_KNOWN), len(server.received)) == (first, 1)
    await server.close()
    await rig.clock.advance(61)
    assert await fetch(rig, WELL_KNOWN) == first


async def test_a_failing_server_is_502_and_not_404(rig):
    await rig.serve(server := await rig.server())

    async def fail(request, message):
        return web.Response(status=500)

    server.intercept = fail
    assert (await rig.http.get(address(rig, WELL_KNOWN))).status == 502


async def test_routes_under_a_public_path(rig, issuer, tmp_path):
    url = (await rig.server()).url
    routes = {"git": {"upstream": url, "auth": {"scopes_supported": "read write"}}, "db": {"upstream": url}}
    gateway = await rig.serve(
        None, issuer.settings() | {"public_url": "https://example.com/tools"}, config=routes_file(tmp_path, **routes)
    )
    challenge = (await rig.modern(url=gateway.url_of("git")).call("any")).headers["WWW-Authenticate"]
    assert challenge == f'Bearer resource_metadata="https://example.com/tools{WELL_KNOWN}/git/mcp"'
    for path in (f"{WELL_KNOWN}/git/mcp", f"{WELL_KNOWN}/tools/git/mcp"):
        assert await fetch(rig, path) == {
            "resource": "https://example.com/tools/git/mcp",
            "authorization_servers": [issuer.url],
            "scopes_supported": ["read", "write"],
            "bearer_methods_supported": ["header"],
        }
    for_git = issuer.headers(aud="https://example.com/tools/git/mcp")
    assert (await rig.modern(headers=for_git, url=gateway.url_of("git")).request("tools/list")).status == 200
    assert (await rig.modern(headers=for_git, url=gateway.url_of("db")).request("tools/list")).status == 401


async def test_keys_name_no_authorization_server(rig):
    await rig.serve(await protected_server(rig, WELL_KNOWN), KEYS)
    assert "authorization_servers" not in await fetch(rig, WELL_KNOWN)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("", "Bearer @"),
        ("bearer", "bearer @"),
        ("Bearer Resource_Metadata = http://inner/x", "Bearer @"),
        ('Bearer realm = "a, \\"b",resource_metadata="http://i/a,b"', 'Bearer @, realm = "a, \\"b"'),
        ('Basic realm="x"', 'Basic realm="x"'),
        (
            'Negotiate YQ==, Bearer scope="a", DPoP algs="ES256"',
            'Negotiate YQ==, Bearer @, scope="a", DPoP @, algs="ES256"',
        ),
        ('Bearer error_description="open', 'Bearer @, error_description="open'),
    ],
)
def test_a_challenge_keeps_all_but_its_metadata(theirs, ours):
    assert naming_metadata(theirs, "https://p/m") == ours.replace("@", 'resource_metadata="https://p/m"')


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(["Bearer", "resource_metadata", "=", '"', "\\", ",", " ", "x"])).map("".join))
def test_any_bearer_challenge_ends_up_naming_the_public_metadata(rest):
    assert metadata_url_in(naming_metadata(f"Bearer realm=x, {rest}", "https://p/m")) == "https://p/m"
