"""One approval across each pairing of eras."""

import pytest

from tests.support.scripted_clients import accept
from tests.support.scripted_server import MODERN, form, text


async def approving_server(rig, revision):
    server = await rig.server(revision)

    @server.tool
    async def deploy(turn):
        if revision != MODERN:
            answer = (await turn.ask("elicitation/create", form()))["result"]
        elif (answer := turn.params.get("inputResponses", {}).get("answer")) is None:
            question = {"method": "elicitation/create", "params": form()}
            return {"resultType": "input_required", "inputRequests": {"answer": question}, "requestState": "own"}
        return text(answer["content"]["answer"])

    await rig.serve(server)
    return server


@pytest.mark.parametrize("revision", ["2025-11-25", MODERN])
async def test_modern_client(rig, revision):
    await approving_server(rig, revision)
    client = rig.modern()
    asked = await client.call("deploy")
    assert asked.result["inputRequests"]["answer"]["params"]["message"] == "Sure?"
    assert (asked.result["requestState"] == "own") == (revision == MODERN)
    assert (await client.retry(asked, {"answer": accept(answer="yes")})).text == "yes"


@pytest.mark.parametrize("revision", ["2025-11-25", MODERN])
async def test_legacy_client(rig, revision):
    await approving_server(rig, revision)
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy"})
    assert (await client.answer(await reply.next(), accept(answer="yes"))).status == 202
    assert (await reply.end()).result == text("yes")
