"""What is hidden is refused by every way in, and the server never hears of the attempt."""

import pytest
from structlog.testing import capture_logs

from tests.behaviour.policy.helpers import (
    answers_in,
    connect,
    converse,
    every_pairing,
    every_server,
    rule_file,
    serve,
    tool_pages,
)
from tests.support.scripted_clients import accept, until

SECRET, PUBLIC = "file:///srv/secrets/key", "file:///srv/public/a"
UPDATED = "notifications/resources/updated"


def completion(reference):
    return {"ref": reference, "argument": {"name": "path", "value": ""}}


@every_pairing
async def test_hidden_things_are_in_no_list(rig, era, revision):
    await serve(rig, "hide", revision)
    client = await connect(rig, era)
    assert await tool_pages(client) == [["get_issue"], [], ["srch", "search", "deploy", "rollback"]]
    assert (await client.request("prompts/list")).result["prompts"] == [{"name": "review"}]
    resources = (await client.request("resources/list")).result["resources"]
    assert [resource["uri"] for resource in resources] == ["docs://guide", PUBLIC]
    templates = (await client.request("resources/templates/list")).result["resourceTemplates"]
    assert [template["uriTemplate"] for template in templates] == ["file:///srv/{+path}"]


@every_pairing
async def test_hidden_things_are_refused(rig, era, revision):
    server = await serve(rig, "hide", revision)
    client = await connect(rig, era)
    assert (await client.call("delete_repo")).error == {"code": -32602, "message": "Unknown tool: delete_repo"}
    assert (await client.request("prompts/get", {"name": "debug_dump"})).error["code"] == -32602
    missing = (await client.request("resources/read", {"uri": SECRET})).error
    assert (missing["code"], missing["data"]) == (-32602 if era == "modern" else -32002, {"uri": SECRET})
    for reference in (
        {"type": "ref/prompt", "name": "debug_dump"},
        {"type": "ref/resource", "uri": SECRET[:-3] + "{name}"},
    ):
        assert (await client.request("completion/complete", completion(reference))).error
    assert not any(map(server.got, ["tools/call", "prompts/get", "resources/read", "completion/complete"]))
    assert (await client.call("get_issue")).text == "get_issue"


async def test_other_spellings_of_a_hidden_uri_are_refused(rig):
    server = await serve(rig, "hide")
    client = await rig.legacy()
    for uri in [
        "file:///srv/public/../secrets/key",
        "file:///srv/public/%2e%2e/secrets/key",
        "file:///srv/%73ecrets/key",
        "file:///srv//secrets/key",
        "FILE://localhost/srv/secrets/key",
        "file:/srv/secrets/key",
        "file:///srv\\secrets\\key",
        " file:///srv/sec\trets/key",
    ]:
        assert (await client.request("resources/read", {"uri": uri})).error["code"] == -32002, uri
    assert not server.got("resources/read")


@pytest.mark.parametrize("params", [{"name": ["delete_repo"]}, {"name": "get_issue", "Name": "delete_repo"}, {}])
async def test_a_name_that_a_server_might_read_differently_is_refused(rig, params):
    server = await serve(rig, "hide")
    client = await rig.legacy()
    assert "name must be given once" in (await client.request("tools/call", params)).error["message"]
    assert not server.got("tools/call")


async def test_a_call_sent_as_a_notification_is_not_forwarded(rig):
    server = await serve(rig, "hide")
    await (await rig.legacy()).notify("tools/call", {"name": "delete_repo"})
    assert not server.got("tools/call")


async def test_a_folder_and_a_template_do_not_show_what_is_hidden(rig):
    await serve(rig, "hide")
    client = rig.modern()
    contents = (await client.request("resources/read", {"uri": "file:///srv"})).result["contents"]
    assert [part["uri"] for part in contents] == ["docs://guide", PUBLIC]
    asked = completion({"type": "ref/resource", "uri": "file:///srv/{+path}"})
    assert (await client.request("completion/complete", asked)).result["completion"] == {"values": ["public/a"]}


@every_server
async def test_a_listen_leaves_hidden_resources_out(rig, revision):
    server = await serve(rig, "hide", revision)
    wanted = {"notifications": {"resourceSubscriptions": [SECRET, "file:///srv"]}}
    stream = await rig.modern().open("subscriptions/listen", wanted)
    assert (await stream.next())["params"]["notifications"] == {"resourceSubscriptions": ["file:///srv"]}
    await server.publish(UPDATED, {"uri": SECRET})
    await server.publish(UPDATED, {"uri": PUBLIC})
    assert (await stream.next())["params"]["uri"] == PUBLIC
    assert not any(b"secrets" in item.raw for item in server.received)


@every_server
async def test_a_legacy_session_hears_nothing_of_hidden_resources(rig, revision):
    server = await serve(rig, "hide", revision)
    client = await rig.legacy()
    stream = await client.stream()
    assert (await client.request("resources/subscribe", {"uri": SECRET})).error["code"] == -32002
    await until(lambda: server.listens or any(session.stream for session in server.sessions.values()))
    await server.publish(UPDATED, {"uri": SECRET})
    await server.publish(UPDATED, {"uri": PUBLIC})
    assert (await stream.next())["params"] == {"uri": PUBLIC}


async def test_allowlist(rig):
    await serve(rig, "allowlist")
    assert await tool_pages(rig.modern()) == [["get_issue"], [], ["search"]]
    assert (await rig.modern().call("deploy")).error["code"] == -32602


@every_pairing
async def test_rename(rig, era, revision):
    server = await serve(rig, "rename", revision)
    client = await connect(rig, era)
    assert (await tool_pages(client))[2] == ["search", "github_search", "github_deploy", "github_rollback"]
    for old in ("deploy", "srch", "github_srch"):
        assert (await client.call(old)).error["message"] == f"Unknown tool: {old}"
    assert not server.got("tools/call")
    assert (await client.call("search")).text == "srch"
    reply, _ = await converse(client, "github_deploy", ["form", "form"], accept(answer="yes"))
    assert (reply.text, answers_in(reply)) == ("deploy", [accept(answer="yes")] * 2)


async def test_a_renamed_prompt_is_completed_under_its_new_name_only(rig, tmp_path):
    server = await serve(rig, rule_file(tmp_path, "{match: {prompt: review}, rename: critique}"))
    client = rig.modern()
    assert (await client.request("prompts/get", {"name": "critique"})).result["description"] == "review"
    assert (await client.request("completion/complete", completion({"type": "ref/prompt", "name": "review"}))).error
    assert (await client.request("completion/complete", completion({"type": "ref/prompt", "name": "critique"}))).result
    assert [item.message["params"]["ref"]["name"] for item in server.got("completion/complete")] == ["review"]


async def test_a_renamed_tool_takes_the_place_of_one_with_that_name(rig, tmp_path):
    await serve(rig, rule_file(tmp_path, "{match: {tool: srch}, rename: search}"))
    assert (await tool_pages(rig.modern()))[2] == ["search", "deploy", "rollback"]
    assert (await rig.modern().call("search")).text == "srch"


async def test_a_rule_keeps_to_its_route(rig, tmp_path):
    server = await rig.server()
    server.tools = dict.fromkeys(["a", "b"])
    rule_file(tmp_path, "{match: {route: prod-*, tool: a}, hide: true}")
    config = tmp_path / "gateway.yaml"
    config.write_text(f"rules: rules.yaml\nroutes:\n  prod-eu: {server.url}\n  staging: {server.url}\n")
    gateway = await rig.serve(config=config)
    assert await tool_pages(rig.modern(url=gateway.url_of("prod-eu"))) == [["b"]]
    assert await tool_pages(rig.modern(url=gateway.url_of("staging"))) == [["a", "b"]]


async def test_a_rule_that_misses_by_its_spelling_is_logged_once(rig, tmp_path):
    await serve(rig, rule_file(tmp_path, "{match: {tool: [Delete-Repo, deploy]}, hide: true}"))
    with capture_logs() as logs:
        for _ in range(2):
            assert "delete_repo" in (await tool_pages(rig.modern()))[0]
    missed = [(record["rule"], record["pattern"]) for record in logs if record["event"] == "guard_matches_nothing"]
    assert missed == [("line 2", "Delete-Repo")]
