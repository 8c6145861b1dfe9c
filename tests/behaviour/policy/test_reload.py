"""A changed rule file takes effect, and a wrong one changes nothing."""

import pytest
from structlog.testing import capture_logs

from gateway.config.values import ConfigError
from gateway.config.watching import POLL_SECONDS
from tests.behaviour.policy.helpers import answers_in, rule_file, serve, tool_pages
from tests.support.scripted_clients import accept


def hiding(tool):
    return f"{{match: {{tool: {tool}}}, hide: true}}"


async def first_page(rig):
    return (await tool_pages(rig.modern()))[0]


async def test_a_change_applies_once_it_has_settled(rig, tmp_path):
    await serve(rig, rule_file(tmp_path, hiding("delete_repo")))
    rule_file(tmp_path)  # a writer has got as far as the first line
    await rig.clock.advance(POLL_SECONDS)
    rule_file(tmp_path, hiding("get_issue"))
    await rig.clock.advance(POLL_SECONDS)
    assert await first_page(rig) == ["get_issue"]
    await rig.clock.advance(POLL_SECONDS)
    assert await first_page(rig) == ["delete_repo"]


@pytest.mark.parametrize("wrong", ["rules:\n  - hid: true\n", "rules: [", "", None])
async def test_a_wrong_file_keeps_the_old_rules(rig, tmp_path, wrong):
    await serve(rig, path := rule_file(tmp_path, hiding("delete_repo")))
    path.unlink()
    if wrong is not None:
        path.write_text(wrong)
    with capture_logs() as logs:
        await rig.clock.advance(10 * POLL_SECONDS)
    [rejection] = [record for record in logs if record["event"] == "rules_rejected"]
    assert rejection["problems"][0].startswith(str(path))
    assert await first_page(rig) == ["get_issue"]
    rule_file(tmp_path, hiding("get_issue"))
    await rig.clock.advance(2 * POLL_SECONDS)
    assert await first_page(rig) == ["delete_repo"]


async def test_a_wrong_file_stops_the_start(rig, tmp_path):
    with pytest.raises(ConfigError, match=r"rules\.yaml:2: hid: unknown key; did you mean 'hide'"):
        await serve(rig, rule_file(tmp_path, "hid: true"))


async def test_a_config_map_update(rig, tmp_path):
    def publish(folder, tool):
        (tmp_path / folder).mkdir()
        rule_file(tmp_path / folder, hiding(tool))
        (tmp_path / "..data_tmp").symlink_to(folder)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("..first", "delete_repo")
    (tmp_path / "rules.yaml").symlink_to("..data/rules.yaml")
    await serve(rig, tmp_path / "rules.yaml")
    publish("..second", "get_issue")
    await rig.clock.advance(2 * POLL_SECONDS)
    assert await first_page(rig) == ["delete_repo"]


async def test_clients_hear_that_the_list_changed(rig, tmp_path):
    await serve(rig, rule_file(tmp_path))
    wanted = {"notifications": {"toolsListChanged": True, "promptsListChanged": True}}
    listen = await rig.modern().open("subscriptions/listen", wanted)
    await listen.next()
    streams = [listen, await (await rig.legacy()).stream()]
    rules = []
    for kind in ("prompt", "tool"):
        rules.append(f"{{match: {{{kind}: x}}, hide: true}}")
        rule_file(tmp_path, *rules)
        await rig.clock.advance(2 * POLL_SECONDS)
        for stream in streams:
            assert (await stream.next())["method"] == f"notifications/{kind}s/list_changed"


async def test_a_parked_call_keeps_its_rules(rig, tmp_path):
    await serve(rig, rule_file(tmp_path, "{match: {tool: deploy}, rename: ship}"))
    client = rig.modern()
    asked = await client.call("ship", {"ask": ["form"]})
    rule_file(tmp_path, hiding("deploy"))
    await rig.clock.advance(2 * POLL_SECONDS)
    assert answers_in(await client.retry(asked, {"answer": accept(answer="yes")})) == [accept(answer="yes")]
    assert (await client.call("deploy")).error["code"] == -32602
