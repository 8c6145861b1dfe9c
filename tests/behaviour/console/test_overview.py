"""The tables, and the bounds on what the console keeps."""

import asyncio
import gc

import pytest

from gateway.core.exchange.call import Call
from tests.behaviour.console.helpers import LEGACY, asking_server, named, page, rows, url
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import MODERN, form, text
from tests.support.task_clients import BY_KEY, KEYS


async def subjects(rig, query=""):
    return [subject.text for subject in (await page(rig, f"/console{query}")).all("subject")]


async def test_a_routes_era_appears_when_it_is_detected(rig):
    server = await asking_server(rig)
    origin = server.url.removesuffix("/mcp")
    assert await rows(rig, "routes") == [["default /mcp", origin, "HTTP", *["not yet known"] * 2, "0", "0", "0"]]
    await rig.modern().call("echo")
    await rig.legacy()
    assert await rows(rig, "routes") == [["default /mcp", origin, "Streamable HTTP", "legacy", "legacy", "1", "2", "1"]]


async def test_a_pinned_era_shows_at_once_and_a_urls_secrets_never(rig):
    server = await rig.server(MODERN)
    await rig.serve(f"http://me:pass-1@127.0.0.1:{server.port}/key-2/mcp?k=key-3", {"upstream.era": "modern"})
    origin = f"http://127.0.0.1:{server.port}"
    assert (await rows(rig, "routes"))[0][1:5] == [origin, "Streamable HTTP", *["modern, pinned"] * 2]


async def test_traffic_by_client_has_legacy_first_with_first_and_last_seen(rig):
    await asking_server(rig)
    old = await rig.legacy("2025-06-18")
    await rig.clock.advance(90)
    await old.call("echo")
    await old.notify("notifications/roots/list_changed")
    await rig.clock.advance(10)
    await rig.modern().call("echo", meta=named("new"))
    assert await rows(rig, "clients") == [
        ["scripted 1", "legacy 2025-06-18", "default", "2", "", "1 min 40 s ago", "10.0 s ago"],
        ["new 1.0", f"modern {MODERN}", "default", "1", "", "just now", "just now"],
    ]


async def test_clients_beyond_the_limit_are_summed(rig):
    await asking_server(rig, settings={"console.max_clients": 4})
    for number in range(12):
        await rig.clock.advance(1)
        await rig.modern().call("echo", meta=named(f"client-{number}" + "x" * 500))
    table = await rows(rig, "clients")
    assert len(table) <= 5
    assert table[0][0].startswith("client-11") and len(table[0][0]) < 210
    assert table[-1][0] == "others (console.max_clients)"
    assert sum(int(row[3]) for row in table) == 12


async def test_waiting_calls_of_both_eras_show_their_age_until_answered(rig):
    server = await asking_server(rig)
    modern = rig.modern()
    asked = await modern.call("deploy", meta=named("new"))
    await rig.clock.advance(30)
    legacy = await rig.legacy()
    reply = await legacy.open("tools/call", {"name": "deploy"})
    question = await reply.next()
    await rig.clock.advance(5)
    idle = await rig.legacy()
    stream = await idle.stream()
    session = await until(lambda: (last := list(server.sessions.values())[-1]).stream and last)
    asking = asyncio.create_task(session.ask("elicitation/create", form()))
    loose = await stream.next()
    old = ["local", "scripted", f"legacy {LEGACY}", "default", "open request", "elicitation/create"]
    assert await rows(rig, "waiting") == [
        ["deploy", "local", "new", f"modern {MODERN}", "default", "parked", "elicitation/create", "35.0 s"],
        ["deploy", *old, "5.0 s"],
        ["outside any call", *old, "0 ms"],
    ]
    await modern.retry(asked, {"answer": accept(answer="yes")})
    for client, open_question in ((legacy, question), (idle, loose)):
        await client.answer(open_question, accept(answer="yes"))
    await asyncio.gather(reply.end(), asking)
    assert await rows(rig, "waiting") == []


async def test_plain_calls_push_out_neither_approvals_nor_failures(rig):
    await asking_server(rig, settings={"console.max_calls": 2})
    client = rig.modern()
    await client.retry(await client.call("deploy"), {"answer": accept(answer="yes")})
    await client.call("missing")
    for _ in range(5):
        await client.call("echo")
    assert await subjects(rig) == [f"tools/call {name}" for name in ("echo", "echo", "missing", "deploy")]
    assert await subjects(rig, "?show=questions") == ["tools/call deploy"]
    assert await subjects(rig, "?show=failed") == ["tools/call missing"]
    assert await subjects(rig, "?show=legacy") == []


async def test_older_calls_are_on_further_pages(rig):
    await asking_server(rig)
    for number in range(52):
        await rig.modern().call(f"tool-{number}")

    async def follow(query, label):
        link = next(link for link in (await page(rig, f"/console{query}")).all("a") if link.text == label)
        return link.attributes["href"].removeprefix("/console").partition("#")[0]

    first = "?tool=tool&live=1"
    second = await follow(first, "Older calls")
    third = await follow(second, "Older calls")
    assert await subjects(rig, third) == ["tools/call tool-1", "tools/call tool-0"]
    assert "tool=tool" in third and "live=1" in third
    assert [await follow(third, "Newer calls"), await follow(second, "Newer calls")] == [second, first]
    assert await follow(third, "Newest calls") == first


async def test_calls_and_waiting_rows_are_filtered_by_tool_client_and_caller(rig):
    await asking_server(rig, settings=BY_KEY)
    ada, bob = (rig.modern(headers={"Authorization": f"Bearer {key}"}) for key in KEYS.values())
    await ada.call("deploy", meta=named("Editor"))
    await bob.call("deploy", meta=named("a & b"))
    await bob.call("echo", meta=named("Editor"))
    for query, calls, waiting in [
        ("", ["bob", "bob", "ada"], ["ada", "bob"]),
        ("?tool=ECH", ["bob"], []),
        ("?client=editor", ["bob", "ada"], ["ada"]),
        ("?client=a+%26+b", ["bob"], ["bob"]),
        ("?caller=+bob+&tool=deploy", ["bob"], ["bob"]),
        ("?caller=%ff%00", [], []),
    ]:
        assert [node.text for node in (await page(rig, f"/console{query}")).all("caller")] == calls, query
        assert [row[1] for row in await rows(rig, "waiting", query)] == waiting, query


async def test_two_versions_of_a_client_have_a_row_each(rig):
    await asking_server(rig)
    for version in ("1.0", "2.0", "1.0"):
        await rig.modern().call("echo", meta=named("editor", version))
    assert {row[0]: row[3] for row in await rows(rig, "clients")} == {"editor 1.0": "2", "editor 2.0": "1"}


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
async def test_a_retry_with_no_answer_does_not_reset_the_age(rig, revision):
    await asking_server(rig, revision)
    client = rig.modern()
    asked = await client.call("deploy")
    await rig.clock.advance(30)
    asked = await client.retry(asked)
    await rig.clock.advance(5)
    held_as = "parked" if revision == LEGACY else "with the client"
    assert [row[5:] for row in await rows(rig, "waiting")] == [[held_as, "elicitation/create", "35.0 s"]]
    await client.retry(asked, {"answer": accept(answer="yes")})
    assert await rows(rig, "waiting") == []


async def test_the_rounds_of_two_modern_peers_are_linked_for_each_caller(rig):
    await asking_server(rig, MODERN, BY_KEY | {"timeouts.park": 60})
    ada, bob = (rig.modern(headers={"Authorization": f"Bearer {key}"}) for key in KEYS.values())
    asked = await ada.call("deploy")
    await bob.call("deploy")
    await ada.retry(asked, {"answer": accept(answer="yes")})
    retry, other, first = (await page(rig)).all("call")
    assert [call.all("state")[0].text for call in (retry, other, first)] == ["ok", "waiting", "input required"]
    expected = [f"/console/call?id={call.attributes['data-call']}" for call in (first, retry)]
    for call in (first, retry):
        assert [link.attributes["href"] for link in call.all("rounds")[0].all("a")] == expected
    assert not other.all("rounds")
    assert [row[1] for row in await rows(rig, "waiting")] == ["bob"]
    await rig.clock.advance(61)
    assert await rows(rig, "waiting") == []


async def test_a_failed_approval_outlasts_good_approvals_and_other_failures(rig):
    server = await asking_server(rig, settings={"console.max_calls": 2})

    @server.tool
    async def breaks(turn):
        await turn.ask("elicitation/create", form())
        return text("no", isError=True)

    client = rig.modern()
    for tool in ("breaks", "deploy", "deploy", "deploy"):
        await client.retry(await client.call(tool), {"answer": accept(answer="yes")})
        await client.call("missing")
    assert await subjects(rig, "?show=failed") == [f"tools/call {name}" for name in ("missing", "missing", "breaks")]


async def test_a_saved_link_shows_no_other_call_after_a_restart(rig):
    server = await asking_server(rig)
    await rig.modern().call("echo")
    link = (await page(rig)).all("facts")[0].all("a")[0].attributes["href"]
    assert "echo" in (await page(rig, link)).all("h2")[0].text
    await rig.serve(server)
    await rig.modern().call("echo")
    response = await rig.http.get(url(rig, link))
    assert response.status == 404 and "before a restart" in await response.text()


@pytest.mark.parametrize(
    ("path", "status"), [("/console?show=x", 400), ("/console/call?id=9", 404), ("/console/call?id=x", 404)]
)
async def test_bad_queries(rig, path, status):
    await asking_server(rig)
    assert (await rig.http.get(url(rig, path))).status == status


@pytest.mark.parametrize("payloads", [False, True])
async def test_an_ended_call_is_not_held(rig, payloads):
    await asking_server(rig, MODERN, {"console.payloads": payloads})
    client = await rig.legacy()
    reply = await client.open("tools/call", {"name": "deploy", "arguments": {"marker": rig.gateway.shared.replica}})
    await client.answer(await reply.next(), accept(answer="yes"))
    await reply.end()

    def is_released():
        gc.collect()
        calls = (item for item in gc.get_objects() if type(item) is Call)
        return not any(call.params.get("arguments") == {"marker": rig.gateway.shared.replica} for call in calls)

    await until(is_released)
    assert (await subjects(rig))[0] == "tools/call deploy"
