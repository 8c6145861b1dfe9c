"""In a cut-over, the console tells the two servers apart, and keeps what their shadows showed."""

import pytest

from tests.behaviour.console.helpers import page, rows
from tests.behaviour.cutover.helpers import Deployment, named_server
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, RpcError, text

SHADOW = {"match": {"tool": "look"}, "shadow": True}


async def cut_over(rig, folder, *rules):
    main, candidate = await named_server(rig, "same"), await named_server(rig, "same", MODERN)
    await Deployment(rig, folder, upstream=main, candidate=candidate).set_rules(*rules).start()
    return main, candidate


async def shadow(rig, result):
    await rig.modern().call("look")
    await until(lambda: rig.metric("mcp_gateway_shadow_calls_total", result=result))


async def test_it_says_which_server_is_the_candidate_and_which_served_a_call(rig, tmp_path):
    servers = await cut_over(rig, tmp_path, {"match": {"tool": "where"}, "candidate": True})
    main, candidate = (server.url.removesuffix("/mcp") for server in servers)
    for tool in ("where", "look"):
        await rig.modern().call(tool)
    shown = [(row[1], row[3]) for row in await rows(rig, "routes")]
    assert shown == [(f"main {main}", "legacy"), (f"candidate {candidate}", "modern")]
    calls = (await page(rig)).all("call")
    for call, role, address in zip(calls, ("main", "candidate"), (main, candidate), strict=True):
        assert call.all("role")[0].text == role
        assert f"{role} server" in call.all("lanes")[0].text and address in call.all("lanes")[0].text


@pytest.mark.parametrize("how", ["with error -32000", "with a tool error"])
async def test_a_finding_says_how_the_candidate_failed_and_outlasts_an_outage(rig, tmp_path, how):
    _, candidate = await cut_over(rig, tmp_path, SHADOW)

    @candidate.tool
    async def look(turn):
        if "tool" in how:
            return text("private", isError=True)
        raise RpcError(-32000, "private")

    await shadow(rig, "different")
    await candidate.close()
    await shadow(rig, "failed")
    difference, outage = (await page(rig)).all("shadows")[0].all("a")
    assert difference.text == f"the candidate fails {how}, and the main server succeeds"
    for link in (difference, outage):
        own_page = await page(rig, link.attributes["href"])
        assert link.text in own_page.all("fault")[0].text and "private" not in own_page.text
