"""TLS on the listener, and toward the server."""

import asyncio
import json
import re
import ssl
import sys
import urllib.request

import aiohttp
import pytest
from aiohttp import web

from gateway.auth.documents import UnavailableError, fetch_document
from gateway.config.values import ConfigError
from tests.behaviour.auth.certificates import Authority
from tests.behaviour.auth.parts import KEYS, tool_server
from tests.support.scripted_clients import ModernClient


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


async def call_trusting(rig, authority):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=authority.trust())) as http:
        return await ModernClient(http, rig.gateway.url_of("default")).call("hello")


async def test_the_listener_follows_a_renewed_certificate(rig, authority, tmp_path):
    files = authority.issue("gateway")
    await rig.serve(await tool_server(rig), {"http.tls": files})
    assert (await call_trusting(rig, authority)).text == "hello"
    files["key_file"].write_text("half written")
    await rig.clock.advance(2)
    assert (await call_trusting(rig, authority)).text == "hello"
    (other := Authority(tmp_path, "other")).issue("gateway")
    await rig.clock.advance(2)
    assert (await call_trusting(rig, other)).text == "hello"
    with pytest.raises(aiohttp.ClientConnectorCertificateError):
        await call_trusting(rig, authority)


async def test_a_challenge_names_https(rig, authority):
    await rig.serve(await tool_server(rig), KEYS | {"http.tls": authority.issue("gateway")})
    assert f'"https://{rig.gateway.address}/' in (await call_trusting(rig, authority)).headers["WWW-Authenticate"]


async def test_a_bad_certificate_stops_the_start(rig, authority):
    server, good = await rig.server(), authority.issue("good")
    for files, cause in [
        (good | {"key_file": authority.issue("other")["key_file"]}, "the key that matches"),
        (good | {"cert_file": "no-such-file"}, "cannot read no-such-file"),
        (authority.issue("locked", password=b"secret"), "is encrypted"),
    ]:
        with pytest.raises(ConfigError, match=f"http.tls: .*{cause}"):
            await rig.serve(server, {"http.tls": files})
    with pytest.raises(ConfigError, match="holds no PEM certificate"):
        await rig.serve(server.url.replace("http:", "https:"), {"upstream.tls.ca_file": good["key_file"]})


async def secure_server(rig, authority, address="127.0.0.1", client_certificate=ssl.CERT_REQUIRED):
    server = await tool_server(rig)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority.file)
    context.load_cert_chain(*authority.issue("server", address).values())
    context.verify_mode = client_certificate
    await web.TCPSite(server._runner, "127.0.0.1", 0, ssl_context=context).start()
    return server, f"https://127.0.0.1:{server._runner.addresses[-1][1]}/mcp"


async def test_a_private_authority_and_a_client_certificate(rig, authority):
    server, url = await secure_server(rig, authority)
    await rig.serve(url, {"upstream.tls.ca_file": authority.file})
    assert (await rig.modern().call("hello")).error
    assert not server.received
    await rig.serve(url, {"upstream.tls": {"ca_file": authority.file} | authority.issue("client")})
    assert (await rig.modern().call("hello")).text == "hello"


@pytest.mark.parametrize(("address", "trusted"), [("127.0.0.1", False), ("127.0.0.2", True)])
async def test_an_unknown_authority_or_a_wrong_name_is_refused(rig, authority, address, trusted):
    server, url = await secure_server(rig, authority, address)
    await rig.serve(url, {"upstream.tls": authority.issue("client") | {"ca_file": authority.file if trusted else None}})
    reply = await rig.modern().call("hello")
    assert (reply.status, server.received) == (502, [])
    assert "certificate was refused" in reply.error["message"]


async def test_a_plain_authority_that_python_refuses_is_explained(rig, tmp_path, monkeypatch):
    def as_from_python_3_13(*arguments, make=ssl.create_default_context, **options):
        context = make(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    if sys.version_info < (3, 13):
        monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    plain = Authority(tmp_path, is_plain=True)
    _, url = await secure_server(rig, plain, client_certificate=ssl.CERT_NONE)
    await rig.serve(url, {"upstream.tls.ca_file": plain.file})
    cure = "Python 3.13 .*-addext keyUsage=critical,keyCertSign"
    assert re.search(cure, (await rig.modern().call("hello")).error["message"])
    with pytest.raises(UnavailableError, match=cure):
        await fetch_document(url, plain.trust())


async def test_both_hops_in_a_real_process(rig, authority, start_gateway, tmp_path):
    """The command runs on uvloop, which has its own TLS code."""
    server, url = await secure_server(rig, authority)

    async def metadata(request, message):
        return web.json_response({"resource": url, "resource_name": "inner"})

    server.intercept = metadata
    upstream = {"url": url, "tls": {"ca_file": authority.file} | authority.issue("client")}
    settings = {"upstream": upstream, "http": {"tls": authority.issue("gateway")}}
    (config := tmp_path / "gateway.json").write_text(json.dumps(settings, default=str))
    gateway = await asyncio.to_thread(start_gateway, "--config", str(config))
    base = gateway.url.replace("http:", "https:").removesuffix("/mcp")
    page = f"{base}/.well-known/oauth-protected-resource"
    with await asyncio.to_thread(urllib.request.urlopen, page, timeout=30, context=authority.trust()) as response:
        assert json.load(response) == {"resource": f"{base}/mcp", "resource_name": "inner"}


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_real_process_trusts_the_authorities_of_its_system(rig, authority, start_gateway, tmp_path, trusted):
    """Both for calls and for OAuth documents, which go through different HTTP clients."""
    server, url = await secure_server(rig, authority, client_certificate=ssl.CERT_NONE)

    async def metadata(request, message):
        return web.json_response({"resource": url, "resource_name": "inner"}) if "well-known" in request.path else None

    server.intercept = metadata
    system = authority if trusted else Authority(tmp_path, "other")
    gateway = await asyncio.to_thread(start_gateway, "--upstream", url, env={"SSL_CERT_FILE": str(system.file)})
    async with rig.http.get(f"{gateway.base_url}/.well-known/oauth-protected-resource") as response:
        assert ("inner" in await response.text()) is trusted
    assert (await rig.modern(url=gateway.url).call("hello")).status == (200 if trusted else 502)
