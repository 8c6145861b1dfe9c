"""`replay`."""

import asyncio
import gc
import json
import os
import signal
import tracemalloc

import pytest
from aiohttp import web

from gateway.migration.replay.results import Results
from gateway.migration.replay.runner import Replay
from tests.support.gateways import gateway_command
from tests.support.processes import environment, free_port
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, RpcError, form, text
from tests.system.migration.helpers import ELICIT, LEGACY, asked, asking, cli, line, plan_for, replay, returning, write

both_eras = pytest.mark.parametrize("revision", [LEGACY, MODERN])


def failing(*error):
    async def handler(turn):
        raise RpcError(*error)

    return handler


@both_eras
@pytest.mark.parametrize("client", ["2025-06-18", LEGACY, MODERN])
async def test_answers_follow_the_content_and_not_the_order(rig, path, revision, client):
    server = await rig.server(revision)
    server.tools["deploy"] = asking(server, form("Second?"), form("First?"))
    write(
        path,
        line("deploy", text("two one"), revision=client, questions=[asked("First?", "one"), asked("Second?", "two")]),
    )
    replayed = await replay(path, server)
    assert (replayed.status, replayed.verdicts, server.runs["deploy"]) == (0, ["same"], 3 if revision == MODERN else 1)


@both_eras
async def test_an_approval_never_goes_to_a_changed_question(rig, path, revision):
    server = await rig.server(revision)
    server.tools["delete"] = asking(server, form("Delete 3000 files?"))
    write(path, line("delete", text("yes"), questions=[asked("Delete 3 files?")]))
    replayed = await replay(path, server)
    assert replayed.differences[0] == ("question_changed", "questions.0.params.message")
    assert replayed.json["calls"][0]["differences"][1]["replayed"] == "cancel"
    assert not any(b"accept" in request.raw for request in server.received)
    for ignores in ({"ignore_text": [r"\d+ files"]}, {"ignore": ["message"]}):
        assert (await replay(path, server, **ignores)).differences[0][0] == "question_changed"
    assert not any(b"accept" in request.raw for request in server.received)
    assert (await replay(path, server, ignore_text=[r"\d+ files"], in_questions=True)).status == 0


@both_eras
async def test_dropped_and_added_questions(rig, path, revision):
    server = await rig.server(revision)
    server.tools |= {"dropped": returning(text("yes")), "added": asking(server, form(), form())}
    write(
        path, line("dropped", text("yes"), questions=[asked()]), line("added", text("yes cancel"), questions=[asked()])
    )
    replayed = await replay(path, server)
    assert [kind for kind, _ in replayed.differences] == ["question_dropped", "question_added"]
    assert replayed.status == 1


@pytest.mark.parametrize("client", [LEGACY, MODERN])
async def test_what_only_the_era_changes_is_no_difference(rig, path, client):
    server = await rig.server(MODERN)
    visit = {"mode": "url", "message": "Sign in", "url": "https://example.com/login"}
    identity = {"_meta": {"io.modelcontextprotocol/serverInfo": {"name": "port", "version": "2"}}}
    server.tools = {
        "b": returning(text("ok", isError=False, **identity)),
        "a": asking(server, form() | {"mode": "form"}),
        "login": asking(server, visit),
    }
    server.methods["resources/read"] = failing(-32602, "No such resource", {"uri": "x://gone"})
    tools = [
        {"name": name, "inputSchema": {"type": "object"}, "execution": {"taskSupport": "forbidden"}}
        for name in ("a", "b", "login")
    ]
    url_required = {"code": -32042, "message": "Sign in", "data": {"elicitations": [visit | {"elicitationId": "7"}]}}
    gone = {"code": 0, "message": "Unknown resource: x://gone"}
    write(
        path,
        line("b", text("ok"), revision=client),
        line("a", text("yes"), revision=client, questions=[asked()]),
        line("login", revision=client, error=url_required),
        line("", {"tools": tools}, revision=client, method="tools/list", params={}),
        line("", revision=client, method="resources/read", params={"uri": "x://gone"}, error=gone),
    )
    replayed = await replay(path, server)
    assert (replayed.differences, replayed.verdicts) == ([], ["same"] * 5)


@pytest.mark.parametrize(
    ("recorded", "now", "summaries"),
    [
        (text("5"), text("5", structuredContent={"sum": 5}), []),
        (text("5"), text("6", structuredContent={"sum": 6}), ["The result changed"]),
        (text("5", structuredContent={"sum": 5}), text("5"), ["The result lacks a value"]),
    ],
)
async def test_structured_content_may_come_but_not_go(rig, path, recorded, now, summaries):
    server = await rig.server()
    server.tools["add"] = returning(now)
    replayed = await replay(write(path, line("add", recorded)), server)
    assert [entry["summary"] for entry in replayed.json["calls"][0].get("differences", ())] == summaries
    assert ("use --learn" in replayed.reports["text"]) == bool(summaries)


async def test_only_titles_that_an_sdk_made_up_do_not_count(rig, path):
    def titled(form_title, field_title):
        fields = {"dry_run": {"type": "boolean"} | ({"title": field_title} if field_title else {})}
        schema = {"type": "object", "properties": fields} | ({"title": form_title} if form_title else {})
        return {"message": "Sure?", "requestedSchema": schema}

    server = await rig.server()
    server.tools["t"] = asking(server, titled(None, None))
    forms = [titled("Approval", "Dry Run"), titled("Last chance", None), titled(None, "Pretend")]
    declined = [{"method": ELICIT, "params": params, "answer": {"action": "decline"}} for params in forms]
    write(path, *(line("t", text("decline"), questions=[question]) for question in declined))
    # The specification gives a form no title of its own, so only that of a field counts.
    assert (await replay(path, server)).verdicts == ["same", "same", "different"]


async def test_roots_from_outside_a_call_serve_a_port_that_asks_in_it(rig, path):
    server = await rig.server(MODERN)

    @server.tool
    async def where(turn):
        if (answer := turn.params.get("inputResponses", {}).get("roots")) is None:
            return {"resultType": "input_required", "inputRequests": {"roots": {"method": "roots/list"}}}
        return text(answer["roots"][0]["uri"])

    client = {"revision": LEGACY, "capabilities": {"roots": {}}, "roots": [{"uri": "file:///project"}]}
    assert (await replay(write(path, line("where", text("file:///project"), client=client)), server)).verdicts == [
        "same"
    ]


async def test_ignored_paths_reach_into_json_text(rig, path):
    def result(identity, total):
        order = {"id": identity, "total": total}
        return text(json.dumps(order), structuredContent=order)

    server = await rig.server()
    server.tools["order"] = returning(result("new", 2))
    write(path, line("order", result("old", 2.0)), line("order", result("old", True)))
    assert (await replay(path, server)).verdicts == ["different", "different"]
    replayed = await replay(path, server, ignore=["id"])
    assert replayed.verdicts == ["same", "different"]
    assert replayed.differences == [("outcome_changed", "result.structuredContent.total")]
    server.tools["order"] = returning(text(json.dumps({"id": "new", "total": 2})))
    write(path, line("order", text(json.dumps({"id": "old", "total": 1}))))
    assert (await replay(path, server, ignore=["id"])).differences == [
        ("outcome_changed", "result.content.0.text.total")
    ]


async def test_a_changed_list_names_the_tool_and_follows_the_new_cursors(rig, path):
    def page(name, cursor=None, **members):
        tool = {"name": name, "inputSchema": {"type": "object"}, **members}
        return {"tools": [tool]} | ({"nextCursor": cursor} if cursor else {})

    async def listing(turn):
        return page("b", description="new") if turn.params.get("cursor") == "new" else page("a", "new")

    server = await rig.server()
    server.methods["tools/list"] = listing
    write(
        path,
        line("", page("a", "old"), method="tools/list", params={}),
        line("", page("b", description="old"), method="tools/list", params={"cursor": "old"}),
    )
    replayed = await replay(path, server)
    assert [(item["grade"], item["path"]) for item in replayed.json["definitions"]] == [
        ("safe", "result.tools.b.description")
    ]
    assert replayed.status == 0


async def test_calls_that_shared_a_session_share_one_again(rig, path):
    server = await rig.server()

    @server.tool
    async def count(turn):
        turn.session.state["n"] = turn.session.state.get("n", 0) + 1
        return text(str(turn.session.state["n"]))

    write(path, *(line("count", text(n), session=session) for session, n in ("a1", "b1", "a2", "b2", "a3")))
    assert (await replay(path, server)).verdicts == ["same"] * 5
    assert not server.sessions


async def test_redacted_values_are_never_sent_and_match_anything(rig, path):
    server = await rig.server()
    server.tools["login"] = returning(text("key abc ok", structuredContent={"token": "live-secret", "n": 1}))
    recorded = text("key [redacted] ok", structuredContent={"token": "[redacted]", "n": 1})
    write(
        path,
        line("login", recorded, arguments={"password": "[redacted]"}),
        line("login", incomplete="cancelled"),
        line("login", recorded),
        line("login", text("key [redacted] failed")),
    )
    replayed = await replay(path, server)
    assert (replayed.verdicts, server.runs["login"]) == (["skipped", "skipped", "same", "different"], 2)
    assert not any("live-secret" in report for report in replayed.reports.values())


async def test_a_report_hides_a_new_secret_wherever_the_result_repeats_it(rig, path):
    server = await rig.server()
    server.tools["login"] = returning(text("Use live-secret", structuredContent={"token": "live-secret"}))
    write(path, line("login", text("Take [redacted]", structuredContent={"token": "[redacted]"})))
    replayed = await replay(path, server)
    assert replayed.json["calls"][0]["differences"][0]["replayed"] == "Use [redacted]"


async def test_a_replay_that_compares_nothing_does_not_pass(rig, path):
    server = await rig.server()
    page = line("", {"tools": []}, method="tools/list")
    write(path, page | {"incomplete": "cancelled"})
    replayed = await replay(path, server)
    assert (replayed.status, replayed.verdicts) == (2, ["skipped"])
    write(path, page | {"params": {}}, line("login", text("ok"), arguments={"password": "[redacted]"}))
    done = await cli("replay", path, "-y", "--upstream", server.url)
    assert (done.returncode, "None of the tool calls" in done.stderr, server.received) == (2, True, [])


async def test_errors_and_calls_that_hang_are_differences(rig, path):
    server = await rig.server()
    server.tools |= {
        "broken": failing(-32603, "boom"),
        "hangs": lambda turn: asyncio.Event().wait(),
        "fine": returning(text("ok")),
    }
    write(path, *(line(name, text("ok")) for name in ("broken", "hangs", "fine")))
    running = asyncio.ensure_future(replay(path, server, timeout=20, clock=rig.clock))
    await until(lambda: server.runs["hangs"])
    await rig.clock.advance(21)
    replayed = await running
    assert [kind for kind, _ in replayed.differences] == ["outcome_changed", "call_failed"]
    assert replayed.verdicts[-1] == "same"


async def test_memory_does_not_grow_with_the_recording(rig, path):
    server = await rig.server(MODERN)

    async def forgetful(request, message):
        server.received.clear()
        if message.get("method") == "tools/call":
            return web.json_response(
                {"jsonrpc": "2.0", "id": message["id"], "result": text("new", resultType="complete")}
            )
        return None

    server.intercept = forgetful
    write(
        path, *(line("t", text("old" * 500), questions=[asked()], session=str(n), caller=str(n)) for n in range(1200))
    )
    plan, done, held = plan_for(path, server, flags={"sessions.max_total": 32}), [0], {}

    def measure():
        done[0] += 1
        if done[0] in (200, 1200):
            gc.collect()
            held[done[0]] = tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with Results("", "", []) as results:
            await Replay(plan, results, measure).run()
    finally:
        tracemalloc.stop()
    assert results.totals["different"] == 1200
    assert held[1200] - held[200] < 500_000  # bounded caches take 300,000; keeping each call takes over 1,500,000


async def test_it_asks_before_it_calls_anything(rig, path):
    server = await rig.server()
    server.tools |= {"deploy": returning(text("ok")), "wipe": returning(text("ok"))}
    write(path, line("deploy", text("ok")), line("wipe", text("ok")))
    for typed in ("", "n\n"):
        done = await cli("replay", path, "--upstream", server.url, stdin=typed)
        assert (done.returncode, server.received) == (2, [])
        assert "1  wipe" in done.stderr and "--yes" in done.stderr
    done = await cli("replay", path, "--exclude", "wi*", "--header", "X-Key: k", "--upstream", server.url, stdin="y\n")
    assert (done.returncode, server.runs) == (0, {"deploy": 1})
    assert server.got("tools/call")[0].headers["X-Key"] == "k"


async def test_a_terminal_shows_progress_and_an_interrupt_still_reports(rig, path):
    server = await rig.server()
    server.tools |= {"quick": returning(text("ok")), "hangs": lambda turn: asyncio.Event().wait()}
    write(path, line("quick", text("ok")), line("hangs", text("ok")))
    screen, terminal = os.openpty()
    shown = bytearray()
    loop = asyncio.get_running_loop()
    loop.add_reader(screen, lambda: shown.extend(os.read(screen, 4096)))
    command = gateway_command("replay", path, "-y", "--format", "json", "--upstream", server.url)
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=terminal, env=environment({"TERM": "xterm"})
    )
    try:
        await until(lambda: b"1/2" in shown and server.runs["hangs"])
    finally:
        process.send_signal(signal.SIGINT)
        output, _ = await process.communicate()
        loop.remove_reader(screen)
        os.close(screen)
        os.close(terminal)
    report = json.loads(output)
    assert (process.returncode, report["summary"]["same"]) == (2, 1)
    assert "Interrupted" in report["stopped"]
    assert not server.sessions


async def test_what_cannot_run_exits_2_and_harms_no_file(rig, path):
    server = await rig.server()
    original = write(path, line("deploy", text("ok"))).read_text()
    done = await cli("replay", path, "-y", "--upstream", f"http://127.0.0.1:{free_port()}/mcp")
    assert (done.returncode, "Stopped at line 1" in done.stderr) == (2, True)
    done = await cli("replay", path, "-y", "--output", path, "--upstream", server.url)
    assert (done.returncode, path.read_text()) == (2, original)
    path.write_text(original + "nonsense\n")
    done = await cli("replay", path, "-y", "--upstream", server.url)
    assert (done.returncode, "line 2 is damaged" in done.stderr) == (2, True)
    write(path, line("deploy", incomplete="expired", questions=[{"method": ELICIT, "params": form()}]))
    done = await cli("replay", path, "-y", "--upstream", server.url)
    assert (done.returncode, "never answered" in done.stderr) == (2, True)
    assert not server.received
