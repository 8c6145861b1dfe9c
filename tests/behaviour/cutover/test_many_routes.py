"""Removed routes close and leave nothing behind, and a reload's work grows with the routes plus the rules."""

import gc
import weakref

import pytest

from gateway.proxy.listeners.http import HttpFront
from gateway.proxy.stages.policy.ruleset import LoadedRule
from tests.behaviour.cutover.helpers import Deployment, named_server
from tests.behaviour.reviews.helpers import answers, asking_server, await_review, client_of, decide, hitl
from tests.support.clock import ManualClock
from tests.support.deployments import KEY
from tests.support.memory_store import MemoryStore
from tests.support.scripted_clients import until


async def routes_in_metrics(rig):
    async with rig.http.get(f"{rig.gateway.admin_url}/metrics") as response:
        lines = (await response.text()).splitlines()
    return {line.partition('route="')[2].partition('"')[0] for line in lines} - {""}


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(None) or method(*arguments))
    return calls


@pytest.mark.parametrize("has_store", [False, True])
async def test_a_removed_route_closes_while_another_has_an_open_review(rig, tmp_path, has_store):
    kept, removed = await asking_server(rig), await named_server(rig, "removed")
    config = {"review": {"access": "link"}, "state_keys": [KEY], "hidden_tools": ["look"]}
    deployment = Deployment(rig, tmp_path, routes={"a": kept, "b": removed}, **config)
    await deployment.start(MemoryStore(ManualClock()) if has_store else None)
    reviewed = await client_of(rig, url=rig.gateway.url_of("a"))
    case = hitl(await reviewed.call("deploy", {"ask": ["form"]}))
    client = rig.modern(url=rig.gateway.url_of("b"))
    assert (await client.call("where")).text == "removed"
    assert await routes_in_metrics(rig) == {"a", "b"}
    route = weakref.ref(rig.gateway.routes["b"])

    deployment.edit(routes={"a": kept})
    await until(lambda: not removed.sessions)
    assert (await client.call("where")).status == 404
    assert (await routes_in_metrics(rig), list(rig.gateway.settings.routes)) == ({"a"}, ["a"])
    await until(lambda: gc.collect() >= 0 and route() is None)

    deployment.edit(routes={"b": removed})  # the route with the review stays until its result is fetched
    await rig.clock.advance(5)
    await decide(rig, case["review_url"], field0="yes")
    assert answers(await await_review(reviewed, case))[0]["action"] == "accept"
    await rig.clock.advance(2)
    assert list(rig.gateway.routes) == ["b"]
    assert (await client.call("where")).text == "removed"


async def test_routes_that_are_removed_together_take_one_pass_over_the_rest(rig, tmp_path, monkeypatch):
    server = await named_server(rig, "one")
    deployment = await Deployment(rig, tmp_path, routes={f"r{number}": server for number in range(20)}).start()
    passes = count_calls(monkeypatch, HttpFront, "follow")
    deployment.edit(routes={"r0": server})
    await until(lambda: list(rig.gateway.routes) == ["r0"])
    assert len(passes) == 2  # one for the reload, and one for the removal


async def test_a_reload_does_not_try_each_rule_on_each_route(rig, tmp_path, monkeypatch):
    server, names = await named_server(rig, "one"), [f"r{number}" for number in range(20)]
    deployment = await Deployment(rig, tmp_path, routes=dict.fromkeys(names, server)).start()
    tries = count_calls(monkeypatch, LoadedRule, "covers_route")
    deployment.set_rules(*({"match": {"route": name, "tool": "where"}, "hide": name != "r3"} for name in names))
    assert len(tries) <= len(names)
    assert (await rig.modern(url=rig.gateway.url_of("r3")).call("where")).text == "one"
    assert "Unknown tool" in (await rig.modern(url=rig.gateway.url_of("r4")).call("where")).error["message"]
