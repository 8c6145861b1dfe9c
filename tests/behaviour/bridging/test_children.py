"""Stdio servers, as real child processes."""

import json
import os

import pytest

from gateway.auth.authenticator import build_authenticator
from gateway.config.load import load_settings
from gateway.config.values import ConfigError
from tests.behaviour.bridging.helpers import ALICE, BOB, LOG, YES, hanging, refusal, stdio_server
from tests.support.processes import process_exists
from tests.support.scripted_clients import META


async def child_of(client):
    return json.loads((await client.call("about")).text)


async def test_a_child_gets_a_minimal_environment_and_what_was_asked_for(rig, monkeypatch):
    for name in ("CLOUD_SECRET", "MCP_GATEWAY_STATE_KEYS", "PASSED_ON"):
        monkeypatch.setenv(name, "the gateway's")
    await rig.serve(stdio_server("legacy"), {"upstream.env": {"PASSED_ON": None, "GIVEN": "a=b"}})
    environment = (await child_of(rig.modern(headers=ALICE)))["env"]
    assert [name for name, value in environment.items() if value == "the gateway's"] == ["PASSED_ON"]
    assert (environment["GIVEN"], environment["PATH"]) == ("a=b", os.environ["PATH"])
    assert not any("Bearer alice" in value for value in environment.values())


async def test_a_stdio_server_is_served_off_loopback_only_with_a_waiver(rig):
    """Nothing is bound here: the check comes before the listener."""
    flags = {"listen": "0.0.0.0:0", "upstream.command": ["server"]}
    with pytest.raises(ConfigError, match="--allow-unauthenticated"):
        build_authenticator(load_settings(flags, {}, None), "default", rig.clock)
    waived = load_settings(flags | {"auth.allow_unauthenticated": True}, {}, None)
    assert (await build_authenticator(waived, "default", rig.clock).identify({})).stranger


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_children_are_kept_for_their_callers_and_reaped_at_the_end(rig, era):
    await rig.serve(stdio_server(era))
    alice, bob, again = [(await child_of(rig.modern(headers=who)))["pid"] for who in (ALICE, BOB, ALICE)]
    assert alice == again != bob
    await rig.gateway.close()
    assert not process_exists(alice)
    assert not process_exists(bob)


async def test_a_server_of_both_eras_gets_a_process_for_each(rig):
    await rig.serve(stdio_server("dual"))
    assert (await child_of(rig.modern()))["eras"] == ["modern"]
    assert (await child_of(await rig.legacy()))["eras"] == ["legacy"]


async def test_a_crash_ends_its_own_call_and_no_other(rig):
    await rig.serve(stdio_server("legacy"), {"sessions.state": "none"})
    client = rig.modern()
    asked = await client.call("deploy")
    assert refusal(await client.call("crash")) == (200, -32603, "outcome_unknown")
    assert json.loads((await client.retry(asked, YES)).text) == YES["answer"]


async def test_under_a_cap_of_one_an_abandoned_call_restarts_the_process(rig):
    await rig.serve(stdio_server("legacy"), {"sessions.max_total": 1, "sessions.state": "none"})
    client = rig.modern()
    first = (await child_of(client))["pid"]
    (await hanging(client)).hang_up()
    assert (await child_of(client))["pid"] != first
    assert not process_exists(first)


async def test_a_modern_childs_log_line_is_forwarded_only_when_one_call_can_own_it(rig):
    await rig.serve(stdio_server("modern"))
    client, verbose = rig.modern(), {f"{META}logLevel": "debug"}
    alone = await client.call("log", {"line": "mine"}, meta=verbose)
    assert [line["data"] for line in alone.notified(LOG)] == ["mine"]
    beside = await client.open("tools/call", {"name": "hang"}, meta=verbose | {"progressToken": 1})
    assert (await client.call("log", {"line": "whose?"}, meta=verbose)).notified(LOG) == []
    await rig.gateway.close()
    assert (await beside.end()).notified(LOG) == []


async def test_a_command_that_cannot_start_is_named(rig, tmp_path):
    await rig.serve([tmp_path / "missing"])
    reply = await rig.modern().call("about")
    assert refusal(reply) == (502, -32603, "upstream_unreachable")
    assert "missing" in reply.error["message"]
