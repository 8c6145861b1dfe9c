"""Each official client, through the gateway, against a server on an official SDK of the other era."""

import json

import pytest

from tests.support.clients import LEGACY_CLIENTS, MODERN_CLIENTS, call, run_client
from tests.system.sdk.tour import take_tour


@pytest.mark.parametrize("client", MODERN_CLIENTS)
def test_a_modern_client_tours_a_legacy_server(client, start_peer, start_gateway):
    peer = start_peer("legacy")
    take_tour(client, start_gateway(*peer.target).url, peer)


@pytest.mark.parametrize("client", LEGACY_CLIENTS)
def test_a_legacy_client_tours_a_modern_only_server(client, start_peer, start_gateway):
    peer = start_peer("modern")
    take_tour(client, start_gateway(*peer.target).url, peer)


@pytest.mark.parametrize(("client", "era"), [("ts2", "legacy"), ("ts1", "modern")])
@pytest.mark.parametrize("action", ["decline", "cancel"])
def test_a_refusal_reaches_the_tool_as_it_was_given(client, era, action, start_peer, start_gateway):
    gateway = start_gateway(*start_peer(era).target)
    assert run_client(client, gateway.url, call("ask", label="deploy"), action=action).texts == [f"deploy: {action}"]


@pytest.mark.parametrize("options", [(), ("--json",), ("--event-store",)], ids=["sse", "json", "event-store"])
def test_questions_on_the_get_stream_reach_a_modern_client(options, start_peer, start_gateway):
    gateway = start_gateway(*start_peer("legacy", "http", *options).target)
    seen = run_client(
        "py2",
        gateway.url,
        call("two_rounds", label="twice", related=False),
        call("sample", label="write", related=False),
        answers={"first": "1st", "second": "2nd"},
        sample="a poem",
    )
    assert seen.texts == ["twice: 1st, 2nd", "write: a poem"]


def test_a_legacy_server_without_sessions_serves_a_modern_client(start_peer, start_gateway):
    gateway = start_gateway(*start_peer("legacy", "http", "--stateless").target)
    seen = run_client("py2", gateway.url, call("echo", text="hello"), call("progress", steps=2))
    assert seen.texts == ["hello", "done"]
    assert [report["progress"] for report in seen.notified("notifications/progress")] == [1, 2]


def test_a_modern_caller_who_works_in_sequence_keeps_its_session_state(start_peer, start_gateway):
    gateway = start_gateway(*start_peer("legacy").target)
    steps = [call("count"), call("ask", label="between"), call("count"), call("count")]
    assert run_client("py2", gateway.url, *steps, answers={"answer": "yes"}).texts == ["1", "between: yes", "2", "3"]


def test_a_nullable_form_field_is_repaired_for_the_typescript_client(start_peer, start_gateway):
    gateway = start_gateway(*start_peer("legacy").target)
    seen = run_client("ts2", gateway.url, call("nullable"), answers={"comment": "fine"})
    assert seen.texts == ["comment: fine"]


def test_a_legacy_client_calls_a_tool_that_needs_a_parameter_header(start_peer, start_gateway):
    gateway = start_gateway(*start_peer("modern").target)
    seen = run_client("py1", gateway.url, call("route", region="north"), call("route", region="Zürich "))
    assert seen.texts == ["north", "Zürich "]


@pytest.mark.parametrize("transport", ["http", "stdio"])
def test_a_server_of_both_eras_is_spoken_to_in_the_era_of_each_client(transport, start_peer, start_gateway):
    gateway = start_gateway(*start_peer("dual", transport).target)
    for client, revision in [("py2", "2026-07-28"), ("py1", "2025-11-25")]:
        steps = [call("whoami"), call("ask", label=client)]
        known, answered = run_client(client, gateway.url, *steps, answers={"answer": "yes"}).texts
        assert (json.loads(known)["revision"], answered) == (revision, f"{client}: yes")
