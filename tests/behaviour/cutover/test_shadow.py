"""Calls are copied to the candidate and compared, and no client notices."""

import asyncio

import pytest
from structlog.testing import capture_logs

from tests.behaviour.cutover.helpers import LEGACY, Deployment, begin_deploy, client_of, named_server
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN, text

every_pairing = pytest.mark.parametrize(
    ("era", "old", "new"),
    [(era, old, new) for era in ("modern", "legacy") for old in (LEGACY, MODERN) for new in (LEGACY, MODERN)],
)
READ_ONLY = {"shadow": "read_only"}


def listed(tool, **more):
    return {"match": {"tool": tool}, "shadow": True, **more}


async def shadowed(rig, folder, *rules, old=LEGACY, new=MODERN, **settings):
    old, new = await named_server(rig, "same", old), await named_server(rig, "same", new)
    return old, new, await Deployment(rig, folder, upstream=old, candidate=new, **settings).set_rules(*rules).start()


def shadows(rig, **labels):
    return rig.metric("mcp_gateway_shadow_calls_total", **labels)


async def console(rig):
    page = await (await rig.http.get(f"{rig.gateway.admin_url}/console")).text()
    return page.partition('<section id="shadows">')[2].partition("</section>")[0]


def returning(**members):
    async def tool(turn):
        return {"content": [], "structuredContent": members}

    return tool


@every_pairing
async def test_only_read_only_tools_are_copied_and_the_client_hears_nothing_of_it(rig, tmp_path, era, old, new):
    _, candidate, _ = await shadowed(rig, tmp_path, READ_ONLY, old=old, new=new)

    @candidate.tool
    async def look(turn):
        await turn.notify("notifications/message", {"level": "error", "data": "from the candidate"})
        await candidate.publish("notifications/message", {"level": "error", "data": "from the candidate"})
        return text("same")

    client = await client_of(rig, era)
    stream = await client.stream() if era == "legacy" else None
    replies = [await client.call(tool) for tool in ("where", "look")]
    await until(lambda: shadows(rig))
    assert (shadows(rig, result="same"), shadows(rig), candidate.runs) == (1, 1, {"look": 1})
    if stream is not None:
        await client.delete()
        replies.append(await stream.end())
    assert "from the candidate" not in str([reply.messages for reply in replies])


@every_pairing
async def test_a_shadow_is_compared_up_to_its_question_and_gets_no_answer(rig, tmp_path, era, old, new):
    main, candidate, _ = await shadowed(rig, tmp_path, listed("deploy"), old=old, new=new)
    approve = await begin_deploy(await client_of(rig, era))
    assert (await approve()).text == "same"
    await until(lambda: shadows(rig))
    assert (shadows(rig, result="same"), shadows(rig), candidate.runs, len(main.deployed)) == (1, 1, {"deploy": 1}, 1)
    assert not [item for item in candidate.received if b"inputResponses" in item.raw or b'"action"' in item.raw]


async def test_differences_reach_the_console_as_paths_without_values(rig, tmp_path):
    main, candidate, _ = await shadowed(rig, tmp_path, READ_ONLY, listed("deploy"))
    main.tools["look"] = returning(**{"total": "old-value", "<b>": 1})
    candidate.tools["look"] = candidate.tools["deploy"] = returning(total="new-value")
    with capture_logs() as logs:
        assert (await rig.modern().call("look")).result["structuredContent"]["total"] == "old-value"
        await begin_deploy(rig.modern())
        await until(lambda: shadows(rig, result="different") == 2)
    assert sorted(line["name"] for line in logs if line["event"] == "shadow") == ["deploy", "look"]
    table = await console(rig)
    for finding in ("result.structuredContent.total", "&lt;b&gt;", "succeeds without asking"):
        assert finding in table
    assert "-value" not in table + str(logs)


async def test_the_baseline_allows_what_varies_and_is_followed_as_it_changes(rig, tmp_path):
    (baseline := tmp_path / "baseline.yaml").write_text("version: 1")
    settings = {"baseline": baseline.name, "ignore": ["result.structuredContent.host"]}
    main, candidate, _ = await shadowed(rig, tmp_path, READ_ONLY, shadow=settings)
    main.tools["look"], candidate.tools["look"] = returning(took=1, host="a"), returning(took=2, host="b")
    await rig.modern().call("look")
    await until(lambda: shadows(rig, result="different"))
    baseline.write_text("version: 1\nvaries: [{call: look, path: result.structuredContent.took, as: number}]")
    await rig.clock.advance(4)
    await rig.modern().call("look")
    await until(lambda: shadows(rig, result="same"))


async def test_a_tool_that_the_candidate_does_not_call_read_only_is_not_run(rig, tmp_path):
    _, candidate, _ = await shadowed(rig, tmp_path, READ_ONLY)
    candidate.read_only = set()
    await rig.modern().call("look")
    await until(lambda: shadows(rig, result="different"))
    assert candidate.runs == {}


async def test_a_call_that_is_not_confirmed_never_reaches_the_candidate(rig, tmp_path):
    _, candidate, _ = await shadowed(rig, tmp_path, listed("where", confirm=True))
    client = rig.modern()
    for number, answer in enumerate([{"action": "decline"}, accept(confirm=True)]):
        asked = await client.call("where", {"number": number})
        assert candidate.received == []
        await client.retry(asked, dict.fromkeys(asked.result["inputRequests"], answer))
    await until(lambda: shadows(rig))
    assert [item.message["params"]["arguments"] for item in candidate.got("tools/call")] == [{"number": 1}]


async def test_shadows_are_bounded_and_no_client_waits_for_them(rig, tmp_path):
    main, candidate, _ = await shadowed(rig, tmp_path, listed("*"), shadow={"max_calls": 2, "max_bytes": 1024})
    hanging = []

    @candidate.tool
    async def where(turn):
        hanging.append(turn)
        try:
            await asyncio.Event().wait()
        finally:
            hanging.remove(turn)

    assert [(await rig.modern().call("where")).text for _ in range(5)] == ["same"] * 5
    await until(lambda: len(hanging) == 2)
    assert shadows(rig, result="dropped") == 3
    await rig.clock.advance(30)
    await until(lambda: not hanging and shadows(rig, result="failed") == 2)
    main.tools["look"] = returning(text="x" * 2000)
    await rig.modern().call("look")
    await until(lambda: shadows(rig, result="skipped"))
    assert candidate.runs == {"where": 2}


async def test_a_candidate_that_is_down_harms_no_call(rig, tmp_path):
    _, candidate, _ = await shadowed(rig, tmp_path, READ_ONLY)
    await candidate.close()
    assert (await rig.modern().call("look")).text == "same"
    await until(lambda: shadows(rig, result="failed"))
    assert "upstream_unreachable" in await console(rig)


@pytest.mark.parametrize("how", ["rule", "promotion"])
async def test_a_call_that_the_candidate_serves_is_not_copied_to_it(rig, tmp_path, how):
    _, candidate, deployment = await shadowed(rig, tmp_path, listed("*"))
    if how == "rule":
        deployment.set_rules(listed("*"), {"candidate": True})
    else:
        deployment.edit(upstream=candidate)
    await rig.modern().call("where")
    deployment.set_rules(listed("*")).edit(upstream=await named_server(rig, "same"))
    await rig.modern().call("look")
    await until(lambda: candidate.runs["look"] and shadows(rig))
    assert candidate.runs == {"where": 1, "look": 1}


async def test_a_large_result_is_compared_outside_the_gateways_process(rig, tmp_path, monkeypatch):
    (baseline := tmp_path / "baseline.yaml").write_text("version: 1\nvaries: [{path: rows, as: order}]")
    main, candidate, _ = await shadowed(rig, tmp_path, READ_ONLY, shadow={"baseline": str(baseline)})
    rows = [{"name": f"row {number}", "size": number} for number in range(1000)]
    main.tools["look"] = returning(rows=rows, total=1)
    monkeypatch.setattr("gateway.migration.shadow.comparison.differing_paths", None)  # only in this process
    client = await client_of(rig, "modern")
    for done, total in enumerate((1, 2), 1):
        candidate.tools["look"] = returning(rows=rows[::-1], total=total)
        await client.call("look")
        await until(lambda done=done: shadows(rig) == done)
    assert (shadows(rig, result="same"), shadows(rig, result="different")) == (1, 1)
    assert "result.structuredContent.total" in await console(rig)
