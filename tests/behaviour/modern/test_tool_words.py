"""A tool that fails because its client cannot be asked keeps its own words."""

import json

import pytest

from tests.behaviour.policy.helpers import rule_file
from tests.support.scripted_server import RpcError, form, text

WORDS = "A backup was taken. Ask the user, then call again."
RESULT = text(WORDS, isError=True, structuredContent={"backup": 7})


async def serve(rig, settings=None):
    server = await rig.server()

    @server.tool
    async def returns(turn):
        await turn.ask("elicitation/create", form())
        return RESULT

    @server.tool
    async def raises(turn):
        await turn.ask("elicitation/create", form())
        raise RpcError(-32000, WORDS, {"backup": 7})

    await rig.serve(server, settings)
    return rig.modern({})


@pytest.fixture(params=["not declared", "lent for another tool"])
def settings(request, tmp_path):
    if request.param == "not declared":
        return {}
    return {"rules": str(rule_file(tmp_path, "{match: {tool: other}, decline: always}"))}


async def test_the_error_keeps_its_code_and_carries_the_tools_words(rig, settings, capfd):
    client = await serve(rig, settings)
    returned, raised = await client.call("returns"), await client.call("raises")
    for reply in (returned, raised):
        assert (reply.status, reply.error["code"]) == (400, -32021)
        assert reply.error["message"].endswith(WORDS) and "elicitation" in reply.error["data"]["requiredCapabilities"]
    assert RESULT.items() <= returned.error["data"]["result"].items()
    assert raised.error["data"]["error"] == {"code": -32000, "message": WORDS, "data": {"backup": 7}}
    assert "backup" not in json.dumps(capfd.readouterr())


async def test_a_setting_returns_the_tools_error_as_it_is(rig, settings):
    client = await serve(rig, settings | {"keep_tool_errors": True})
    returned = await client.call("returns")
    assert returned.status == 200 and returned.result["resultType"] == "complete"
    assert RESULT.items() <= returned.result.items()
    assert (await client.call("raises")).error == {"code": -32000, "message": WORDS, "data": {"backup": 7}}
