"""Payloads show only when switched on, and some things never."""

import json

import pytest

from tests.behaviour.console.helpers import LEGACY, asking_server, page
from tests.support.scripted_clients import accept
from tests.support.scripted_server import MODERN, RpcError, text

ON = {"console.payloads": True}


async def test_off_by_default(rig):
    server = await asking_server(rig, message="the-question")

    @server.tool
    async def fails(turn):
        raise RpcError(-32000, "the-error")

    client = rig.modern()
    await client.retry(await client.call("deploy", {"a": "the-argument"}), {"answer": accept(answer="the-answer")})
    await client.call("fails")
    await client.request("resources/read", {"uri": "db://me:the-password@host/table?key=the-key"})
    shown = (await page(rig)).text
    assert "db://host/table" in shown
    for word in ("question", "argument", "answer", "error", "password", "key"):
        assert f"the-{word}" not in shown


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_answers_and_state_never_show_although_the_server_echoes(rig, revision, era):
    await asking_server(rig, revision, ON, message="the-question")
    state, answer = "servers-own-state", accept(answer="the-answer")
    if era == "modern":
        client = rig.modern()
        asked = await client.call("deploy", {"a": "the-argument"})
        state, reply = asked.result["requestState"], await client.retry(asked, {"answer": answer})
    else:
        client = await rig.legacy()
        reply = await client.open("tools/call", {"name": "deploy", "arguments": {"a": "the-argument"}})
        await client.answer(await reply.next(), answer)
        await reply.end()
    assert reply.text == "the-answer"
    shown = (await page(rig)).text
    assert "the-argument" in shown and "the-question" in shown
    assert "the-answer" not in shown and state not in shown


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize("is_kept", [False, True])
async def test_an_errors_text_is_withheld_or_kept_alone_also_after_an_approval(rig, revision, is_kept):
    server = await asking_server(rig, revision, {"console.error_text": is_kept}, message="the-question")
    ask = server.tools["deploy"]

    @server.tool
    async def deploy(turn):
        if "content" not in (result := await ask(turn)):
            return result
        said = f"{result['content'][0]['text']} and {turn.request.headers['Authorization']}"
        return text(f"The disk is full, so I cannot accept {said}", isError=True)

    @server.tool
    async def fails(turn):
        raise RpcError(-32000, "No such cluster", {"more": "the-data"})

    client = rig.modern(headers={"Authorization": "the-token"})
    await client.retry(await client.call("deploy", {"a": "the-argument"}), {"answer": accept(answer="the-answer")})
    await client.call("fails")
    shown = await page(rig)
    reasons, hints = ([node.text for node in shown.all(name)] for name in ("fault", "withheld"))
    if is_kept:
        assert not hints and reasons == [
            "No such cluster",
            "The disk is full, so I cannot accept [hidden] and [hidden]",
        ]
    else:
        assert not reasons and len(hints) == 2 and "console.error_text" in hints[0]
    for word in ("question", "argument", "answer", "token", "data"):
        assert f"the-{word}" not in shown.text


async def test_credentials_never_show(rig, tmp_path):
    (tmp_path / "key").write_text("leak-from-file")
    own = {
        "upstream.headers": {"X-Own": "leak-own"},
        "upstream.credentials": {"X-Key": {"file": str(tmp_path / "key")}},
    }
    server = await asking_server(rig, settings=ON | own)

    @server.tool
    async def tell(turn):
        sent = [turn.request.headers[name] for name in ("X-Own", "X-Key", "Authorization")]
        return text(" ".join(sent).replace("Bearer", "visible"), structuredContent={"said": json.dumps(turn.arguments)})

    arguments = {"db_password": "leak-1", "deep": [{"apiKey": {"v": "leak-2"}}], "url": "https://u:leak-3@h/p?t=leak-4"}
    reply = await rig.modern(headers={"Authorization": "Bearer leak-caller"}).call("tell", arguments)
    assert reply.text.count("leak") == 3
    shown = (await page(rig)).text
    assert "visible" in shown and "@h/p?" in shown
    assert "leak" not in shown


@pytest.mark.parametrize("big", ["é" * 100_000, [0] * 50_000, {str(n): {} for n in range(9000)}], ids=type)
async def test_a_calls_payloads_are_bounded(rig, big):
    await asking_server(rig, settings=ON | {"console.max_payload_bytes": "2KiB"})
    assert (await rig.modern().call("echo", {"big": big})).result["structuredContent"] == {"big": big}
    request, result = (node.raw for node in (await page(rig)).all("pre"))
    assert "console.max_payload_bytes" in request and "echo" in result
    assert len((request + result).encode()) <= 2048


async def test_a_forwarded_query_parameter_is_hidden_like_a_header(rig):
    await asking_server(rig, settings=ON | {"auth.forward_query": "tenant"})
    client = rig.modern(url=rig.gateway.url + "?tenant=leak-in-query")
    assert (await client.call("echo", {"note": "visible leak-in-query"})).status == 200
    shown = (await page(rig)).text
    assert "visible [hidden]" in shown
    assert "leak" not in shown
