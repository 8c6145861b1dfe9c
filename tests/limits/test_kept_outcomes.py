"""What a finished call leaves behind for repeated retries."""

from tests.support.scripted_clients import accept
from tests.support.scripted_server import form, text

YES = {"answer": accept(answer="yes")}


async def test_the_oldest_outcome_gives_way_and_no_arguments_are_kept(rig):
    server = await rig.server()

    @server.tool
    async def report(turn):
        await turn.ask("elicitation/create", form())
        return text("x" * 600)

    gateway, client = await rig.serve(server, {"limits.max_kept_bytes": 1000}), rig.modern()
    first, second = [await client.call("report", {"input": "y" * 5000}) for _ in range(2)]
    for asked in (first, second):
        assert (await client.retry(asked, YES)).text == "x" * 600
    assert (await client.retry(first, YES)).error["data"]["reason"] == "ended"
    assert (await client.retry(second, YES)).text == "x" * 600
    assert server.runs["report"] == 2
    assert [kept.call.params for kept in gateway.routes["default"].endpoint.modern.lot.calls.values()] == [{}]
