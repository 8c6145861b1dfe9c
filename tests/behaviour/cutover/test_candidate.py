"""Rules move calls to a route's candidate, and back."""

import pytest
from click.testing import CliRunner

from gateway.auth.authenticator import build_authenticator
from gateway.cli.main import main
from gateway.config.load import load_settings
from gateway.config.values import ConfigError
from gateway.core.wire import tasks
from gateway.proxy.cutover.switch import is_in_share
from gateway.proxy.stages.policy.loading import load_rules
from tests.behaviour.cutover.helpers import (
    LEGACY,
    YES,
    Deployment,
    begin_deploy,
    call_after_move,
    client_of,
    named_server,
    was_told_of_loss,
)
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN, RpcError

either_client = pytest.mark.parametrize("era", ["modern", "legacy"])
either_server = pytest.mark.parametrize("revision", [LEGACY, MODERN])
STATE_KEYS = ["A" * 43]


async def deployed(rig, folder, *rules, old=LEGACY, new=MODERN, **settings):
    old, new = await named_server(rig, "old", old), await named_server(rig, "new", new)
    return old, new, await Deployment(rig, folder, upstream=old, candidate=new, **settings).set_rules(*rules).start()


@either_client
@either_server
async def test_a_chosen_tool_moves_and_the_conversation_keeps_its_state(rig, tmp_path, era, revision):
    _, new, deployment = await deployed(rig, tmp_path, new=revision)
    client = await client_of(rig, era)
    assert [(await client.call(tool)).text for tool in ("count", "look")] == ["1", "old"]
    assert new.received == []
    deployment.set_rules({"match": {"tool": "look"}, "candidate": True, "rename": "see"})
    replies = [await client.call(tool) for tool in ("see", "where", "count")]
    assert [reply.text for reply in replies] == ["new", "old", "2"]
    assert not any(map(was_told_of_loss, replies))
    assert rig.metric("mcp_gateway_candidate_calls_total") == 1


async def test_replicas_agree_on_a_share_and_a_larger_one_keeps_its_conversations(rig, tmp_path):
    *_, deployment = await deployed(rig, tmp_path, old=MODERN, sessions={"conversation_header": "X-Chat"})
    await deployment.start()

    async def on_candidate(gateway):
        clients = {number: rig.modern(url=gateway.url, headers={"X-Chat": str(number)}) for number in range(30)}
        return {number for number, client in clients.items() if (await client.call("where")).text == "new"}

    moved = []
    for share in ("0%", "25%", "60 %", "100%"):
        deployment.set_rules({"candidate": share})
        first, second = [await on_candidate(gateway) for gateway in deployment.gateways]
        assert first == second
        moved.append(first)
    assert set() == moved[0] < moved[1] < moved[2] < moved[3] == set(range(30))


@pytest.mark.parametrize("share", [0.5, 10, 50, 99])
def test_a_share_is_as_large_as_it_says(share):
    assert sum(is_in_share("r", str(number), share) for number in range(10_000)) / 100 == pytest.approx(share, abs=1.5)


@either_client
async def test_a_conversation_that_moves_is_told_each_time_and_finds_no_stale_state(rig, tmp_path, era):
    old, _, deployment = await deployed(rig, tmp_path, new=LEGACY)
    client, seen = await client_of(rig, era), []
    for is_on in (False, True, False):
        deployment.set_rules({"candidate": is_on})
        replies = [await client.call("count") for _ in range(2)]
        seen += ["lost" if was_told_of_loss(reply) else reply.text for reply in replies]
    assert seen == ["1", "2", "lost", "1", "lost", "1"]
    await until(lambda: len(old.sessions) == 1)


async def test_a_conversation_that_leaves_a_shared_session_is_told_and_the_session_goes_on(rig, tmp_path):
    *_, deployment = await deployed(rig, tmp_path, sessions={"state": "shared"})
    moving, staying = await rig.legacy(), rig.modern()
    assert [(await client.call("count")).text for client in (moving, staying)] == ["1", "2"]
    deployment.set_rules({"match": {"client": "scripted"}, "candidate": True})
    assert was_told_of_loss(await moving.call("where"))
    assert [(await moving.call("where")).text, (await staying.call("count")).text] == ["new", "3"]


@either_client
async def test_a_promoted_candidate_keeps_its_sessions(rig, tmp_path, era):
    _, new, deployment = await deployed(rig, tmp_path, {"candidate": True}, new=LEGACY)
    client = await client_of(rig, era)
    await client.call("count")
    deployment.edit(upstream=new, candidate=None)
    reply = await client.call("count")
    assert (reply.text, was_told_of_loss(reply)) == ("2", False)


@either_client
@either_server
@pytest.mark.parametrize("rollback", ["rule", "setting"])
async def test_an_answer_goes_to_the_server_that_asked(rig, tmp_path, era, revision, rollback):
    old, new = await named_server(rig, "old", revision), await named_server(rig, "new", revision)
    deployment = await Deployment(rig, tmp_path, upstream=old).start()
    client = await client_of(rig, era)
    before = await begin_deploy(client)
    deployment.set_rules({"candidate": True}).edit(candidate=new)
    await call_after_move(client, "where")
    during = await begin_deploy(client)
    assert (await before()).text == "old"
    if rollback == "rule":
        deployment.set_rules({"candidate": True}, {"candidate": False})
    else:
        deployment.edit(candidate=None)
    await call_after_move(client, "where")
    after = await begin_deploy(client)
    await rig.clock.advance(599)
    assert [(await during()).text, (await after()).text] == ["new", "old"]
    assert (len(old.deployed), len(new.deployed)) == (2, 1)


async def test_another_replica_sends_a_retry_to_the_server_that_asked_or_to_none(rig, tmp_path):
    old, new, deployment = await deployed(rig, tmp_path, {"candidate": True}, old=MODERN, state_keys=STATE_KEYS)
    asked = [await rig.modern().call("deploy") for _ in range(2)]
    await deployment.start()
    deployment.edit(candidate=None)
    assert (await rig.modern().retry(asked[0], YES)).text == "new"
    await deployment.start()  # it has never had the candidate
    assert (await rig.modern().retry(asked[1], YES)).error["data"]["reason"] == "server_replaced"
    assert (old.runs, len(new.deployed)) == ({}, 1)


async def test_a_call_that_waits_for_its_confirmation_follows_a_rollback(rig, tmp_path):
    confirm = {"match": {"tool": "where"}, "confirm": True}
    _, new, deployment = await deployed(rig, tmp_path, confirm, {"candidate": True})
    asked = await rig.modern().call("where")
    deployment.set_rules(confirm)
    done = await rig.modern().retry(asked, dict.fromkeys(asked.result["inputRequests"], accept(confirm=True)))
    assert (done.text, new.runs) == ("old", {})


async def test_a_servers_task_is_found_after_a_rollback_on_any_replica(rig, tmp_path):
    old, new, deployment = await deployed(rig, tmp_path, {"candidate": True}, old=MODERN)

    async def start(turn):
        return {"resultType": "task", "taskId": "t1", "status": "working"}

    async def known(turn):
        return {"taskId": "t1", "status": "working"}

    async def unknown(turn):
        raise RpcError(-32602, "Unknown task")

    new.tools["start"] = start
    new.methods |= {"tasks/get": known, "tasks/update": known}
    old.methods["tasks/get"] = unknown
    capabilities = tasks.with_extension({})
    assert (await rig.modern(capabilities).call("start")).result["taskId"] == "t1"
    await deployment.start()
    deployment.set_rules()
    for gateway in deployment.gateways:
        client = rig.modern(capabilities, url=gateway.url)
        assert "taskId" in (await client.request("tasks/update", {"taskId": "t1", "inputResponses": YES})).result
    assert (len(new.got("tasks/update")), old.got("tasks/update")) == (2, [])


async def test_a_candidate_with_the_gateways_credentials_is_not_served_to_anyone(rig, tmp_path):
    url = "http://127.0.0.1:1/mcp"
    candidate = {"url": url, "headers": {"Authorization": "Bearer own"}}
    config = Deployment(rig, tmp_path, upstream=url, candidate=candidate, listen="0.0.0.0:0").config_file
    with pytest.raises(ConfigError, match="the gateway's own credentials"):
        build_authenticator(load_settings({}, {}, config), "default", rig.clock)


def test_validate_reads_the_shadows_baseline(tmp_path):
    (tmp_path / "baseline.yaml").write_text("version: 7")
    servers = "upstream: http://127.0.0.1:1/mcp\ncandidate: http://127.0.0.1:2/mcp\n"
    (config := tmp_path / "gateway.yaml").write_text(servers + "shadow: {baseline: baseline.yaml}")
    result = CliRunner().invoke(main, ["validate", "--config", str(config)])
    assert (result.exit_code, "baseline.yaml:1: version" in result.output) == (1, True)


def test_a_candidate_has_the_short_forms_of_an_upstream(tmp_path):
    (config := tmp_path / "gateway.yaml").write_text("upstream: {command: ./old}\ncandidate: {command: ./new --fast}")
    assert load_settings({}, {}, config).routes["default"].candidate.command == [str(tmp_path / "new"), "--fast"]
    config.write_text("routes: {a: http://127.0.0.1:1/mcp}\ncandidate: http://127.0.0.1:2/mcp")
    with pytest.raises(ConfigError, match=r"gateway.yaml:2: .*under its route"):
        load_settings({}, {}, config)


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ("candidate: 50", "such as 25%"),
        ("candidate: 0.5", "such as 25%"),
        ("candidate: 101%", "such as 25%"),
        ("shadow: true", "list the tools"),
        ("shadow: always", "expected read_only"),
        ("{match: {resource: 'a://b'}, candidate: true}", "this acts on a tool"),
    ],
)
def test_a_doubtful_rule_is_refused(tmp_path, rule, complaint):
    (path := tmp_path / "rules.yaml").write_text(f"rules:\n  - {rule}")
    with pytest.raises(ConfigError, match=complaint):
        load_rules(path)


async def test_readiness_follows_the_candidate_once_it_takes_all_calls(rig, tmp_path):
    async def status():
        await rig.clock.advance(60)
        return (await rig.http.get(f"{rig.gateway.admin_url}/readyz")).status

    old, new, deployment = await deployed(rig, tmp_path, {"candidate": "50%"})
    await old.close()
    assert await status() == 503
    deployment.set_rules({"candidate": True})
    assert await status() == 200
    await new.close()
    assert await status() == 503


async def test_advice_on_the_era_names_the_candidates_own_setting(rig, tmp_path):
    _, new, deployment = await deployed(rig, tmp_path, {"candidate": True}, new=LEGACY)

    @new.tool
    async def refund(turn):
        raise RpcError(-32603, "Handler returned an invalid result")

    client = await rig.legacy()
    assert "set candidate.era to prefer-modern" in (await client.call("refund")).error["message"]
    deployment.edit(candidate={"url": new, "era": "modern"})
    assert "pinned to modern (candidate.era)" in (await client.request("tools/list")).error["message"]
