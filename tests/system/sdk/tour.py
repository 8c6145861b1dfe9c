"""One walk through what both of the project's servers offer. It must come out the same by any route."""

from tests.support.clients import MODERN_CLIENTS, call, request, run_client


def take_tour(client, address, peer):
    stops = [
        (call("echo", text="héllo\n世界"), "héllo\n世界"),
        (call("add", a=2, b=3), "5"),
        (call("ask", label="once"), "once: yes"),
        (call("two_rounds", label="twice"), "twice: 1st, 2nd"),
        (call("several", label="together"), "together: yes, a poem, file:///my%20project"),
        (call("sample", label="write"), "write: a poem"),
        (call("progress", steps=3), "done"),
        (call("log"), "logged"),
        (request("prompts/get", name="ask", arguments={"label": "prompt"}), "prompt: yes"),
        (request("resources/read", uri="peer://ask/resource"), "resource: yes"),
        (request("resources/read", uri="peer://note"), "first note"),
    ]
    seen = run_client(
        client,
        address,
        *(step for step, _ in stops),
        answers={"answer": "yes", "first": "1st", "second": "2nd"},
        sample="a poem",
        roots=["file:///my%20project"],
        log_level="warning",
    )

    assert seen.revision == ("2026-07-28" if client in MODERN_CLIENTS else "2025-11-25")
    assert seen.texts == [text for _, text in stops]
    assert seen.results[1]["structuredContent"] == {"result": 5}
    assert [question["message"] for question in seen.asked("elicitation/create")] == [
        "Question for once",
        "First question for twice",
        "Second question for twice, after 1st",
        "Question for together",
        "Question for prompt",
        "Question for resource",
    ]
    assert [report["progress"] for report in seen.notified("notifications/progress")] == [1, 2, 3]
    assert [line["data"] for line in seen.notified("notifications/message")] == ["log: warning", "log: error"]
    once_each = dict.fromkeys(["once", "twice", "together", "write", "prompt", "resource"], 1)
    assert peer.runs("started") == peer.runs("finished") == once_each
