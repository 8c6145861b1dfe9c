"""Messages that are large enough to be parsed in steps, left as text, and written in slices."""

import gc
import tracemalloc

import pytest

from gateway.core.exchange.call import Call
from gateway.core.wire import codec, sse
from gateway.core.wire.large_json import loads_from_server
from tests.support.scripted_clients import accept
from tests.support.scripted_server import text
from tests.system.faults.pairs import across

ROWS = [{"id": number, "name": f"é[{number}\\", "big": 2**70} for number in range(20_000)]


@across()
async def test_large_arguments_and_a_large_result_cross_exactly(pair):
    reply = await (await pair.start()).call("echo", {"rows": ROWS})
    assert reply.result["structuredContent"] == {"rows": ROWS}


@across(["legacy-http", "modern-http"])
async def test_large_events_keep_their_order_among_small_ones(pair):
    @pair.server.tool
    async def talk(turn):
        token = turn.params["_meta"]["progressToken"]
        for step, size in enumerate([1, 600_000, 1, 600_000]):
            await turn.notify(
                "notifications/progress", {"progressToken": token, "progress": step, "message": "x" * size}
            )
        return text("done")

    reply = await (await (await pair.start()).open("tools/call", {"name": "talk"}, meta={"progressToken": 1})).end()
    assert [len(message["params"]["message"]) for message in reply.messages[:-1]] == [1, 600_000, 1, 600_000]
    assert reply.text == "done"


@across(["legacy-http"], ["modern"])
async def test_a_retry_may_order_large_arguments_in_another_way(pair):
    client = await pair.start()
    asked = await client.call("approve", {"rows": ROWS, "more": 1})
    retry = {"requestState": asked.result["requestState"], "inputResponses": {"answer": accept(answer="yes")}}
    for more, expected in [(2, None), (1, "yes")]:
        reply = await client.request(
            "tools/call", {"name": "approve", "arguments": {"more": more, "rows": ROWS}} | retry
        )
        assert reply.text == expected if expected else reply.error


@across(["modern-http"], ["legacy"])
async def test_a_large_arguments_member_is_still_mirrored(pair):
    pair.server.schemas["echo"] = {"type": "object", "properties": {"say": {"type": "string", "x-mcp-header": "Say"}}}
    await (await pair.start()).call("echo", {"say": "hi", "rows": ROWS})
    assert pair.server.got("tools/call")[0].headers["Mcp-Param-Say"] == "hi"


@pytest.mark.parametrize("is_event", [False, True])
def test_a_structured_result_is_in_memory_twice_at_most(is_event):
    message = b'{"jsonrpc":"2.0","id":1,"result":{"structuredContent":{"rows":[%b0]}}}' % (b'{"a":1},' * 500_000)
    stream, parser = sse.encode(message), sse.Parser(len(message))
    tracemalloc.start()
    try:
        if is_event:
            [(_, data)] = [e for at in range(0, len(stream), 2**16) for e in parser.feed(stream[at : at + 2**16])]
        else:
            data = bytes(bytearray(message))
        written = codec.dumps(loads_from_server(data))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert written == message
    assert peak < 2.25 * len(message)


@across()
async def test_a_call_and_its_result_are_freed_without_the_collector(pair):
    def calls_in_memory():
        return sum(type(each) is Call for each in gc.get_objects())

    client = await pair.start()
    await client.call("echo")  # detection may leave cycles, once
    gc.disable()
    try:
        before = calls_in_memory()
        for _ in range(5):
            assert (await client.call("echo")).text == "hello"
        assert calls_in_memory() <= before + 1  # the latest may still be ending
    finally:
        gc.enable()
