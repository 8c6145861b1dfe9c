"""Rules that set something on a call or its result: cache hints, time-outs, promotion, replay and scopes."""

import asyncio

import pytest

from gateway.config.load import load_settings
from gateway.core.exchange.call import LOCAL_CALLER, Call, Caller, Client
from gateway.core.exchange.faults import Challenge
from gateway.core.exchange.outcome import Outcome
from gateway.core.exchange.question import NoChannel
from gateway.proxy.stages.policy.policy import Policy
from tests.behaviour.policy.helpers import EXAMPLES, answers_in, connect, every_server, rule_file, serve
from tests.support.clock import ManualClock
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN

KEYS = {
    "auth.keys": {
        "reader": "r" * 40,
        "deployer": {"value": "d" * 40, "scopes": ["deploy:write"]},
        "admin": {"value": "a" * 40, "scopes": ["deploy:write", "admin"]},
    }
}


def bearer(letter):
    return {"Authorization": f"Bearer {letter * 40}"}


async def through(rules, method, params, caller=LOCAL_CALLER):
    """The call as the rules leave it."""
    settings = load_settings({"upstream.command": ["unused"], "rules": rules}, {})
    call = Call("default", method, params, caller, Client("modern", MODERN, {}))

    async def inner(call, channel):
        return Outcome({})

    await Policy(settings, ManualClock()).stage(inner)(call, NoChannel())
    return call


def test_with_no_rule_file_a_call_passes_untouched_and_gains_no_frame():
    call, channel = object(), object()
    stage = Policy(load_settings({"upstream.command": ["unused"]}, {}), ManualClock()).stage
    assert stage(lambda *given: given)(call, channel) == (call, channel)


@every_server
async def test_cache_hints(rig, revision):
    await serve(rig, "cache", revision)

    async def hints(client, method, **params):
        result = (await client.request(method, params)).result
        return result.get("ttlMs"), result.get("cacheScope")

    client = rig.modern()
    assert await hints(client, "tools/list", cursor="1") == (300_000, "private")
    assert await hints(client, "resources/list") == (0, "private")
    assert await hints(client, "resources/read", uri="docs://guide") == (3_600_000, "public")
    assert await hints(client, "resources/read", uri="file:///srv/a") == (0, "private")
    assert await hints(await rig.legacy(), "tools/list") == (None, None)


async def test_an_approval_outlives_the_routes_park_timeout(rig):
    await serve(rig, "timeouts")
    client = rig.modern()
    long, usual = [await client.call(tool, {"ask": ["form"]}) for tool in ("deploy", "rollback")]
    await rig.clock.advance(7 * 3600)
    assert answers_in(await client.retry(long, {"answer": accept(answer="yes")})) == [accept(answer="yes")]
    assert "expired" in (await client.retry(usual, {"answer": accept(answer="yes")})).error["message"]


async def test_a_silent_tool_ends_early(rig):
    server = await serve(rig, "timeouts")
    server.tools["search"] = lambda turn: asyncio.Event().wait()
    calling = asyncio.ensure_future(rig.modern().call("search"))
    await until(lambda: server.runs["search"])
    await rig.clock.advance(60)
    assert "said nothing for 30 s" in (await calling).error["message"]


async def test_replayable():
    rules = EXAMPLES / "replayable.yaml"
    assert (await through(rules, "tools/call", {"name": "get_issue"})).rules.replayable
    assert not (await through(rules, "tools/call", {"name": "deploy"})).rules.replayable


async def test_only_tool_calls_are_promoted(tmp_path):
    rules = rule_file(tmp_path, "{id: soon, promote_after: 0}", "timeouts: {park: 1m}")
    call = await through(rules, "tools/call", {"name": "deploy"})
    assert (call.rules.promote_after, sorted(call.operator_rules)) == (0, ["line 3", "soon"])
    assert (await through(rules, "prompts/get", {"name": "deploy"})).rules.promote_after is None
    assert (await through(rules, "server/discover", {})).rules.promotes_tasks
    assert not (await through(EXAMPLES / "hide.yaml", "server/discover", {})).rules.promotes_tasks


async def test_a_waiting_call_becomes_a_task(rig):
    server = await serve(rig, "promote")
    server.tools["deploy"] = lambda turn: asyncio.Event().wait()
    client = rig.modern({"extensions": {"io.modelcontextprotocol/tasks": {}}})
    offered = (await client.request("server/discover")).result["capabilities"]
    assert offered.get("extensions") == client.capabilities["extensions"]
    calling = asyncio.ensure_future(client.call("deploy"))
    await until(lambda: server.runs["deploy"] and rig.clock.has_timer(5))
    await rig.clock.advance(5)
    assert (await calling).result["resultType"] == "task"


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_scopes(rig, era):
    server = await serve(rig, "scopes", settings=KEYS)
    reader, deployer, admin = [await connect(rig, era, headers=bearer(letter)) for letter in "rda"]
    for client, tool, needed in [(reader, "deploy", "deploy:write"), (deployer, "rollback", "deploy:write admin")]:
        refused = await client.call(tool)
        assert refused.status == 403
        assert f'error="insufficient_scope", scope="{needed}"' in refused.headers["WWW-Authenticate"]
    assert not server.runs
    for client, tool in [(reader, "search"), (deployer, "deploy"), (admin, "rollback")]:
        assert (await client.call(tool)).text == tool


async def test_scopes_that_nobody_verified_do_not_count():
    caller = Caller("someone", scopes=frozenset({"deploy:write"}))
    with pytest.raises(Challenge, match="did not verify"):
        await through(EXAMPLES / "scopes.yaml", "tools/call", {"name": "deploy"}, caller)


async def test_scopes_follow_a_renamed_tool_and_every_way_to_a_resource(rig, tmp_path):
    rules = rule_file(
        tmp_path,
        "{match: {tool: deploy}, rename: ship, scopes: admin}",
        "{match: {resource: 'file:///srv/secrets/*'}, scopes: admin, cacheScope: public}",
    )
    await serve(rig, rules, settings=KEYS)
    reader, admin, uri = rig.modern(headers=bearer("r")), rig.modern(headers=bearer("a")), "file:///srv/secrets/key"
    assert (await reader.call("ship")).status == 403
    assert (await reader.request("resources/read", {"uri": "file:///srv/x/../secrets/key"})).status == 403
    listen = {"notifications": {"resourceSubscriptions": [uri]}}
    assert (await reader.request("subscriptions/listen", listen)).status == 403
    assert uri.encode() not in (await reader.request("resources/read", {"uri": "file:///srv"})).raw
    assert (await admin.request("resources/read", {"uri": uri})).result["cacheScope"] == "private"
    assert (await admin.request("resources/read", {"uri": "file:///srv"})).result["cacheScope"] == "private"


async def test_scopes_for_a_whole_route_cover_the_handshake_and_lists(rig, tmp_path):
    await serve(rig, rule_file(tmp_path, "scopes: admin"), settings=KEYS)
    assert (await rig.legacy(headers=bearer("d"))).greeting.status == 403
    assert (await rig.modern(headers=bearer("d")).request("tools/list")).status == 403
    assert (await rig.modern(headers=bearer("a")).request("tools/list")).status == 200
