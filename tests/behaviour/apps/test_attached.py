"""The `app` rule gives a server's form an App that the gateway serves."""

import pytest
from aiohttp import web

from gateway.config.watching import POLL_SECONDS
from tests.behaviour.apps.hosts import APP_HOST, MIME_TYPE, UI, server_capabilities
from tests.behaviour.policy.helpers import answers_in, connect, converse, every_pairing, every_server, rule_file, serve
from tests.support.scripted_clients import accept
from tests.support.scripted_server import form

YES = accept(answer="yes")


async def app_uri(host, tool="deploy"):
    _, [question] = await converse(host, tool, ["form"], YES)
    return question["params"].get("_meta", {}).get("ui", {}).get("resourceUri")


async def html_at(host, uri):
    [view] = (await host.request("resources/read", {"uri": uri})).result["contents"]
    assert (view["uri"], view["mimeType"]) == (uri, MIME_TYPE)
    return view["text"]


@every_pairing
async def test_a_host_gets_the_app_and_the_whole_form(rig, era, revision):
    server = await serve(rig, "app", revision)
    host = await connect(rig, era, APP_HOST)
    assert (await server_capabilities(host))["extensions"][UI] == {"elicitation": {}}
    reply, [question] = await converse(host, "deploy", ["form"], YES)
    assert form().items() <= question["params"].items()
    assert answers_in(reply) == [YES]
    assert "elicitation/create" in await html_at(host, question["params"]["_meta"]["ui"]["resourceUri"])
    assert not server.got("resources/read")
    assert await app_uri(host, "search") is None


@every_server
@pytest.mark.parametrize("ui", [None, {"mimeTypes": [MIME_TYPE]}, {"mimeTypes": ["text/html"], "elicitation": {}}])
async def test_other_clients_get_the_native_form(rig, revision, ui):
    await serve(rig, "app", revision)
    client = rig.modern({"elicitation": {"form": {}}} | ({"extensions": {UI: ui}} if ui else {}))
    assert UI not in (await server_capabilities(client)).get("extensions", {})
    assert await app_uri(client) is None


@every_server
async def test_a_url_and_the_servers_own_app_are_left_alone(rig, revision):
    await serve(rig, "app", revision)
    own = {"ui": {"resourceUri": "ui://own/view"}}
    ask = ["url", ["elicitation/create", form() | {"_meta": own}]]
    _, questions = await converse(rig.modern(APP_HOST), "deploy", ask, {"action": "decline"})
    assert [question["params"].get("_meta") for question in questions] == [None, own]


async def test_a_server_without_resources_gains_empty_lists(rig, tmp_path):
    server = await rig.server()
    server.capabilities = {"tools": {}}
    await rig.serve(server, {"rules": rule_file(tmp_path, "app: builtin:approval")})
    host = rig.modern(APP_HOST)
    assert (await server_capabilities(host))["resources"] == {}
    assert (await host.request("resources/list")).result["resources"] == []
    assert (await host.request("resources/templates/list")).result["resourceTemplates"] == []
    assert "resources" not in await server_capabilities(rig.modern())


async def test_an_edited_app_gets_a_new_uri_and_the_old_one_still_reads(rig, tmp_path):
    (view := tmp_path / "my view.html").write_text("\ufeff<p>first</p>")
    await serve(rig, rule_file(tmp_path, "app: my view.html", "{match: {resource: '*'}, hide: true}"))
    host = rig.modern(APP_HOST)
    first = await app_uri(host)
    view.write_text("<p>second</p>")
    await rig.clock.advance(2 * POLL_SECONDS)
    assert [await html_at(host, uri) for uri in (first, await app_uri(host))] == ["<p>first</p>", "<p>second</p>"]


@every_server
async def test_the_app_is_not_served_to_a_caller_whom_the_server_refuses(rig, revision):
    server = await serve(rig, "app", revision)
    host = rig.modern(APP_HOST, {"Authorization": "Bearer revoked-later"})
    uri = await app_uri(host)

    async def refuse(request, message):
        return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})

    server.intercept = refuse
    for client in (host, rig.modern(APP_HOST)):
        assert (await client.request("resources/read", {"uri": uri})).status == 401
