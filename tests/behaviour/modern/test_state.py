"""What `requestState` is bound to. A retry that is refused leaves the call parked."""

import base64
import json

import pytest

from gateway.core.wire.sealing import Sealer
from gateway.proxy.downstream.modern.parked_calls import open_state
from tests.behaviour.bridging.helpers import ALICE, BOB, YES, refusal, served, stocked
from tests.support.tools import ROOT

FIXTURE = json.loads((ROOT / "tests" / "fixtures" / "request_state_meg1.json").read_text())
OLD_KEY, NEW_KEY = (base64.b64encode(bytes([number]) * 32).decode() for number in (1, 2))


def refused_as(reason):
    return 400, -32602, reason


def flipped(state):
    return state[:-20] + ("B" if state[-20] == "A" else "A") + state[-19:]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (flipped, "tampered"),
        (lambda state: state[:-1], "tampered"),
        (lambda state: state + "=", "tampered"),
        (lambda state: state + "é", "tampered"),
        (lambda state: "meg1.", "tampered"),
        (lambda state: [state], "tampered"),
        (lambda state: "meg1.00000000" + state[13:], "unknown_key"),
        (lambda state: "another server's", "foreign"),
    ],
)
async def test_state_that_was_changed_is_refused_and_counted(rig, change, reason):
    server = await served(rig)
    client = rig.modern()
    asked = await client.call("deploy")
    assert refusal(await client.retry(asked, YES, state=change(asked.result["requestState"]))) == refused_as(reason)
    assert rig.metric("mcp_gateway_rejected_state_total", reason=reason) == 1
    assert (server.answers(), server.runs["deploy"]) == ([], 1)
    assert (await client.retry(asked, YES)).text == "yes"


@pytest.mark.parametrize("other", [BOB, None, {"X-Forwarded-For": "_hidden"}], ids=["bob", "local", "stranger"])
async def test_state_is_bound_to_its_caller_before_and_after_the_outcome(rig, other):
    await served(rig)
    alice = rig.modern(headers=ALICE)
    asked = await alice.call("deploy")
    for _ in range(2):
        reply = await rig.modern(headers=other).retry(asked, YES)
        assert refusal(reply) == refused_as("wrong_caller")
        assert "refreshed" in reply.error["message"]
        assert (await alice.retry(asked, YES)).text == "yes"


@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("tools/call", {"arguments": {"to": "production", "n": 1}}),
        ("tools/call", {"arguments": {"to": "staging", "n": True}}),
        ("tools/call", {"name": "where"}),
        ("prompts/get", {}),
    ],
)
async def test_state_is_bound_to_its_request_but_not_to_the_order_of_members(rig, method, change):
    await served(rig)
    client = rig.modern()
    asked = await client.call("deploy", {"to": "staging", "n": 1})
    retry = asked.params | {"requestState": asked.result["requestState"], "inputResponses": YES}
    assert refusal(await client.request(method, retry | change)) == refused_as("wrong_request")
    assert (await client.request("tools/call", retry | {"arguments": {"n": 1, "to": "staging"}})).text == "yes"


async def test_state_is_bound_to_its_route(rig, tmp_path):
    server = await stocked(rig)
    config = tmp_path / "servers.json"
    config.write_text(json.dumps({"mcpServers": {name: {"url": server.url} for name in "ab"}}))
    gateway = await rig.serve(config=config)
    asked = await rig.modern(url=gateway.url_of("a")).call("deploy")
    assert refusal(await rig.modern(url=gateway.url_of("b")).retry(asked, YES)) == refused_as("wrong_route")


@pytest.mark.parametrize(("keys", "reason"), [([NEW_KEY], "unknown_key"), ([NEW_KEY, OLD_KEY], "other_replica")])
async def test_state_of_another_process_never_runs_the_tool_again(rig, keys, reason):
    server = await served(rig, settings={"state_keys": [OLD_KEY]})
    asked = await rig.modern().call("deploy")
    await rig.serve(server, {"state_keys": keys})
    assert refusal(await rig.modern().retry(asked, YES)) == refused_as(reason)
    assert server.runs["deploy"] == 1


def test_the_first_format_still_opens():
    state = open_state(Sealer([base64.b64decode(FIXTURE["key"])]), FIXTURE["requestState"])
    assert state._asdict().items() >= FIXTURE["holds"].items()


async def test_a_gateway_still_matches_the_first_format_to_its_request(rig):
    """Only a state whose route, caller and digest all match gets as far as the search for its call."""
    await served(rig, settings={"state_keys": [FIXTURE["key"]]})
    retry = FIXTURE["params"] | {"requestState": FIXTURE["requestState"]}
    assert refusal(await rig.modern().request("tools/call", retry)) == refused_as("other_replica")
