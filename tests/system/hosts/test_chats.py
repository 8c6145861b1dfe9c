"""Hosts as an editor runs them: with several chats, and with a person who sees Codex's forms."""

import pytest

from tests.support.peers import peer_program, server_command
from tests.support.tools import ROOT
from tests.system.hosts.hosts import HOSTS, Codex
from tests.system.hosts.parts import CONFIRM_RULE, entry, launches, think, thinking_server


@pytest.mark.parametrize("name", HOSTS)
def test_a_new_chat_has_the_state_that_it_has_directly(name, tmp_path):
    servers, counts = ("direct", "wrapped"), []
    with HOSTS[name](tmp_path) as host:
        host.write({server: thinking_server(tmp_path, server) for server in servers})
        host.wrap("--server=wrapped")
        host.serve()
        for calls in (2, 1):
            chat = host.new_chat()
            counts += [[think(chat, server) for server in servers] for _ in range(calls)]
            chat.end_turn()

    in_new_chat = 3 if name in ("opencode", "qwen") else 1  # their chats share one connection, and have no id
    assert counts == [[1, 1], [2, 2], [in_new_chat, in_new_chat]]


def test_codex_starts_a_slow_server_once(tmp_path):
    with Codex(tmp_path) as host:
        host.write({"slow": thinking_server(tmp_path, "slow", "sleep 5")})
        host.wrap()

        assert think(host.headless(), "slow") == 1
    assert len(launches(tmp_path, "slow")) == 1


@pytest.fixture(scope="module")
def codex(tmp_path_factory):
    with Codex(tmp_path_factory.mktemp("codex")) as host:
        legacy, modern = entry(server_command("legacy")), entry(server_command("modern"))
        example = entry([peer_program("mcp1"), str(ROOT / "examples" / "deploy.py")])
        host.write({"guarded": legacy, "modern": modern, "direct": legacy, "example": example})
        (host.project / "rules.yaml").write_text(CONFIRM_RULE)
        host.wrap("--server=guarded", "--server=modern", "--server=example", "--rules=rules.yaml")
        host.serve()
        yield host


def accepting(host, text="yes"):
    """Has the person fill in and accept each form. Returns the list that the forms go to."""
    forms = []

    def answer(form):
        forms.append({name: form[name] for name in ("message", "requestedSchema")})
        fields = form["requestedSchema"]["properties"]
        content = {name: True if field["type"] == "boolean" else text for name, field in fields.items()}
        return {"action": "accept", "content": content}

    host.answer = answer
    return forms


def test_codex_shows_the_same_forms_as_directly(codex):
    forms, chat = accepting(codex), codex.new_chat()

    shown = [chat.call(server, "two_rounds", label="a") for server in ("direct", "guarded", "modern")]

    assert shown == ["a: yes, yes"] * 3
    assert forms == forms[:2] * 3


def test_codex_shows_the_examples_pydantic_form(codex):
    accepting(codex, "OPS-1")

    assert "Deployed checkout under OPS-1." in codex.new_chat().call("example", "deploy", service="checkout")


def test_a_person_confirms_in_codexs_form(codex):
    forms = accepting(codex)

    assert codex.new_chat().call("guarded", "sleep", label="confirmed", seconds=0) == "confirmed: slept"
    assert ["confirmed" in form["message"] for form in forms] == [True]


def test_codex_with_full_access_does_not_confirm_by_itself(tmp_path):
    with Codex(tmp_path) as host:
        host.write({"guarded": entry(server_command("legacy"))})
        (host.project / "rules.yaml").write_text(CONFIRM_RULE)
        host.wrap("--rules=rules.yaml")
        chat = host.headless("--sandbox=danger-full-access", "--config=approval_policy=never")

        shown = chat.call("guarded", "sleep", label="unseen", seconds=0)
    assert "not run" in shown


def test_codex_takes_the_form_of_the_projects_example(codex):
    accepting(codex, "OPS-1")

    assert "Deployed checkout under OPS-1." in codex.new_chat().call("example", "deploy", service="checkout")
