"""The hardest case for attribution: nothing on the wire says which call a question belongs to."""

import asyncio
import json

import aiohttp

CALLS = 200
SHARED_ID = 1


async def call_ask(http, url, label, **retry):
    """Raw HTTP, because no SDK lets its caller choose the JSON-RPC id."""
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
    }
    params = {"name": "ask", "arguments": {"label": label, "related": False}, "_meta": meta, **retry}
    headers = {
        "Accept": "application/json, text/event-stream",
        "Authorization": "Bearer one-caller",
        "MCP-Protocol-Version": "2026-07-28",
        "Mcp-Method": "tools/call",
        "Mcp-Name": "ask",
    }
    message = {"jsonrpc": "2.0", "id": SHARED_ID, "method": "tools/call", "params": params}
    async with http.post(url, json=message, headers=headers) as response:
        body = await response.text()
    if response.content_type == "text/event-stream":
        [body] = [line.removeprefix("data:") for line in body.splitlines() if line.startswith("data:")]
    reply = json.loads(body)
    assert reply["id"] == SHARED_ID
    assert "result" in reply, reply
    return reply["result"]


async def test_calls_with_one_id_asked_on_the_get_stream_are_answered_in_reverse(start_peer, start_gateway):
    peer = start_peer("legacy")
    gateway = start_gateway(*peer.target)
    labels = [f"call-{number}" for number in range(CALLS)]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        parked = await asyncio.gather(*(call_ask(http, gateway.url, label) for label in labels))

        assert gateway.metric("mcp_gateway_parked_calls") == CALLS
        assert peer.runs("finished") == {}

        async def answer(label, asked):
            [(key, question)] = asked["inputRequests"].items()
            first_line, _, candidates = question["params"]["message"].partition("\n\n")
            about = first_line.removeprefix("Question for ")
            # A call that has waited out sessions.turn_wait may carry another's question, which then says so.
            assert about == label or candidates.startswith("The server asked this for one of these calls")
            answers = {key: {"action": "accept", "content": {"answer": f"answer to {about}"}}}
            result = await call_ask(
                http, gateway.url, label, inputResponses=answers, requestState=asked["requestState"]
            )
            assert result["content"] == [{"type": "text", "text": f"{label}: answer to {label}"}]

        await asyncio.gather(*map(answer, reversed(labels), reversed(parked)))

    assert peer.runs("started") == peer.runs("finished") == dict.fromkeys(labels, 1)
    assert gateway.metric("mcp_gateway_parked_calls") == 0
