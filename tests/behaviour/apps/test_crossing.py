"""A server's own Apps cross between the eras unchanged, with no rule."""

import pytest

from tests.behaviour.apps.hosts import APP_HOST, MIME_TYPE, UI, server_capabilities
from tests.behaviour.policy.helpers import answers_in, asking, connect, converse, declared, every_pairing
from tests.support.scripted_clients import META, accept
from tests.support.scripted_server import MODERN, form, text

VIEW = "ui://shop/view.html"
LINK = {"ui": {"resourceUri": VIEW, "visibility": ["app"]}, "ui/resourceUri": VIEW, "shop/own": [1]}
POLICY = {"ui": {"csp": {"connectDomains": ["https://example.com"]}, "permissions": {"camera": {}}, "domain": "d"}}
CONTENTS = [{"uri": VIEW, "mimeType": MIME_TYPE, "text": "<p>é\n</p>", "_meta": POLICY}]
APP_FORM = form() | {"_meta": {"ui": {"resourceUri": VIEW}}}


async def app_server(rig, revision, settings=None):
    server = await rig.server(revision)
    server.capabilities = {"tools": {}, "resources": {}, "extensions": {UI: {"elicitation": {}}}}
    server.tools["ask"] = asking(server)

    @server.tool
    async def show(turn):
        return text("shown", structuredContent={"n": 1}, _meta=LINK)

    async def list_tools(turn):
        told = (
            turn.session.handshake["capabilities"]
            if turn.session
            else turn.params["_meta"][f"{META}clientCapabilities"]
        )
        tools = [{"name": "ask"}, *([{"name": "show", "_meta": LINK}] if UI in told.get("extensions", {}) else [])]
        return {"tools": [tool | {"inputSchema": {"type": "object"}} for tool in tools]}

    async def list_resources(turn):
        return {"resources": [{"uri": VIEW, "name": "view", "mimeType": MIME_TYPE, "_meta": POLICY}]}

    async def read(turn):
        server.read_in = turn.session
        return {"contents": CONTENTS}

    server.methods = {"tools/list": list_tools, "resources/list": list_resources, "resources/read": read}
    await rig.serve(server, settings)
    return server


@every_pairing
async def test_capabilities_and_metadata_cross(rig, era, revision):
    server = await app_server(rig, revision)
    host = await connect(rig, era, APP_HOST)
    assert (await server_capabilities(host))["extensions"][UI] == {"elicitation": {}}
    assert (await host.request("tools/list")).result["tools"][1]["_meta"] == LINK
    assert (await host.request("resources/list")).result["resources"][0]["_meta"] == POLICY
    assert (await host.request("resources/read", {"uri": VIEW})).result["contents"] == CONTENTS
    shown = (await host.call("show")).result
    assert (shown["structuredContent"], LINK.items() <= shown["_meta"].items()) == ({"n": 1}, True)
    assert [told["extensions"][UI] for told in declared(server)] == [APP_HOST["extensions"][UI]]


@every_pairing
async def test_an_elicitation_keeps_its_app_and_its_whole_form(rig, era, revision):
    await app_server(rig, revision)
    host = await connect(rig, era, APP_HOST)
    reply, [question] = await converse(host, "ask", [["elicitation/create", APP_FORM]], accept(answer="yes"))
    assert APP_FORM.items() <= question["params"].items()
    assert answers_in(reply) == [accept(answer="yes")]


@pytest.mark.parametrize("revision", ["2024-11-05", "2025-06-18"])
async def test_the_extension_reaches_older_peers(rig, revision):
    server = await app_server(rig, revision)
    assert (await rig.modern(APP_HOST).request("tools/list")).result["tools"][1]["_meta"] == LINK
    server.revision = MODERN
    await rig.serve(server)
    assert (await server_capabilities(await rig.legacy(revision, APP_HOST)))["extensions"][UI] == {"elicitation": {}}


@every_pairing
async def test_hosts_and_plain_clients_get_their_own_lists(rig, era, revision):
    await app_server(rig, revision)
    host, plain = await connect(rig, era, APP_HOST), await connect(rig, era, {})
    for client, names in [(host, ["ask", "show"]), (plain, ["ask"])] * 2:
        listed = (await client.request("tools/list")).result
        assert [tool["name"] for tool in listed["tools"]] == names
        assert listed.get("cacheScope") == ("private" if era == "modern" else None)


@pytest.mark.parametrize("settings", [{}, {"sessions.max_total": 1}])
async def test_the_view_is_read_from_the_session_of_the_parked_call(rig, settings):
    server = await app_server(rig, "2025-11-25", settings)
    host = rig.modern(APP_HOST)
    asked = await host.call("ask", {"ask": [["elicitation/create", APP_FORM]]})
    assert (await host.request("resources/read", {"uri": VIEW})).result["contents"] == CONTENTS
    assert server.read_in.id == server.got("tools/call")[0].headers["Mcp-Session-Id"]
    assert answers_in(await host.retry(asked, {"answer": {"action": "decline"}})) == [{"action": "decline"}]


async def test_a_legacy_host_reads_the_view_while_it_is_being_asked(rig):
    await app_server(rig, MODERN)
    host = await rig.legacy(capabilities=APP_HOST)
    reply = await host.open("tools/call", {"name": "ask", "arguments": {"ask": [["elicitation/create", APP_FORM]]}})
    question = await reply.next()
    assert (await host.request("resources/read", {"uri": VIEW})).result["contents"] == CONTENTS
    await host.answer(question, {"action": "cancel"})
    assert answers_in(await reply.end()) == [{"action": "cancel"}]


async def test_the_servers_flag_is_never_invented(rig):
    await rig.serve(await rig.server())
    assert UI not in (await server_capabilities(rig.modern(APP_HOST))).get("extensions", {})
