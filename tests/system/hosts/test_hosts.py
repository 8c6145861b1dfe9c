"""Each host with nobody at its terminal, on servers that `wrap` has put the gateway in front of.

A server named `direct_…` is the same server, left unwrapped. One run of a host serves all these tests, since it is slow
to start. docs/desktop.md has the table of what they show.
"""

import os
import re
import signal
from types import SimpleNamespace

import pytest

from tests.support.peers import Peer, server_command
from tests.support.processes import Process, free_port, process_exists, wait_until
from tests.system.hosts.hosts import HOSTS
from tests.system.hosts.parts import (
    CONFIRM_RULE,
    Person,
    entry,
    launches,
    member_of,
    think,
    thinking_server,
    write_script,
)

AWKWARD_WORDS = ["two words", "", "--", "--help", 'it\'s "quoted"', "Zürich", "~/notes", "*", "a\\b"]
KEY = "made-up=key"
KEY_PREFIX = "megrk_"  # of each key that can answer a review


def peer(folder, name, era):
    (run_log := folder / f"{name}.runs").touch()
    return Peer(server_command(era, "--run-log", run_log), run_log)


def recording_server(host, name):
    """Found only by a relative path from its own folder. It notes how it was started."""
    folder = host.project / "a folder"
    folder.mkdir(exist_ok=True)
    lines = [f"{{ pwd; printf '[%s]\\n' \"$@\"; }} >{name}.words", f"env >{name}.env"]
    write_script(folder / name, *lines, f"exec {thinking_server(host.project, name)['command']}")
    members = host.passing("NOTES_KEY")
    members["env"] = members.get("env", {}) | {"PLAIN": "a b", "EMPTY": "", "PYTHONHOME": "/nowhere"}
    return entry([f"./{name}", *AWKWARD_WORDS], cwd=str(folder), **members)


@pytest.fixture(scope="module")
def remote_url(tmp_path_factory):
    port = free_port()
    command = server_command("legacy", "--transport", "http", "--port", port)
    with Process(command, tmp_path_factory.mktemp("logs") / "server.log") as server:
        server.wait_listening(port)
        yield f"http://127.0.0.1:{port}/mcp"


@pytest.fixture(scope="module", params=HOSTS)
def run(request, tmp_path_factory, remote_url):
    with HOSTS[request.param](tmp_path_factory.mktemp(request.param).resolve()) as host:
        folder, person = host.project, Person(host.project)
        eras = {"legacy": "legacy", "direct_legacy": "legacy", "modern": "modern", "direct_modern": "modern"}
        peers = {name: peer(folder, name, era) for name, era in (eras | {"guarded": "legacy"}).items()}
        servers = {name: entry(each.command) for name, each in peers.items()}
        servers["legacy"]["env"] = {f"MCP_GATEWAY_TIMEOUTS__{name}": "0.05" for name in ("HOLD", "HOLD_WITH_PROGRESS")}
        for prefix in ("", "direct_"):
            servers[f"{prefix}thinking"] = thinking_server(folder, f"{prefix}thinking")
            servers[f"{prefix}recording"] = recording_server(host, f"{prefix}recording")
            servers[f"{prefix}remote"] = host.remote(remote_url, "NOTES_KEY")
        host.variables |= {"BROWSER": person.browser, "NOTES_KEY": KEY}
        host.write(servers)
        (folder / "rules.yaml").write_text(CONFIRM_RULE)
        host.wrap("--server=legacy", "--server=modern", "--review=browser")
        host.wrap(
            "--server=guarded", "--server=thinking", "--server=recording", "--server=remote", "--rules=rules.yaml"
        )
        yield SimpleNamespace(host=host, chat=host.headless(), peers=peers, person=person, folder=folder)


def same_both_ways(run, server, tool, **arguments):
    direct, through = (run.chat.call(name, tool, **arguments) for name in (f"direct_{server}", server))
    assert through == direct
    return through


def poll(run, server, pending):
    """Does as the pending result says."""
    number = int(re.search(r"and poll (\d+)", pending)[1])
    return run.chat.call(server, "await_review", case_id=member_of(pending, "case_id"), poll=number)


def test_a_legacy_servers_tools_and_results_are_the_same(run):
    assert run.chat.tools("legacy").keys() - {"await_review"} == run.chat.tools("direct_legacy").keys()
    assert "Zürich" in same_both_ways(run, "legacy", "echo", text="Zürich")
    assert "5" in same_both_ways(run, "legacy", "add", a=2, b=3)
    assert "failed on purpose" in same_both_ways(run, "legacy", "fail")


@pytest.mark.parametrize(("server", "polls"), [("legacy", 30), ("modern", 0)])
def test_a_person_approves_in_the_browser_and_the_model_can_only_wait(run, server, polls):
    shown = run.chat.call(server, "ask", label="approved")
    for _ in range(polls):  # Gemini CLI and Qwen Code halt a model that repeats a call
        shown = poll(run, server, shown)
    link = run.person.next_link()
    assert KEY_PREFIX in link and KEY_PREFIX not in run.chat.prompt.whole
    assert "answer_review" not in run.chat.tools(server)

    run.person.accept(link, "yes")

    wait_until(lambda: run.peers[server].runs("finished")["approved"], "the tool to finish")
    for _ in range(5):  # its result may still be on the way
        if "human_input_required" in shown:
            shown = poll(run, server, shown)
    assert "approved: yes" in shown
    assert run.peers[server].runs()["approved"] == 1


def test_directly_nobody_can_approve(run):
    expected = "direct: cancel" if run.host.name == "codex" else "Method not found"
    assert expected in run.chat.call("direct_legacy", "ask", label="direct")


def test_a_modern_only_server(run):
    assert "hello" in run.chat.call("modern", "echo", text="hello")
    if run.host.name == "codex":
        same_both_ways(run, "modern", "add", a=2, b=3)
    else:
        assert not run.chat.tools("direct_modern")


def test_a_confirm_rule_with_nobody_there_refuses(run):
    shown = run.chat.call("guarded", "sleep", label="guarded", seconds=0)

    assert "not run" in shown
    assert not run.peers["guarded"].runs()


def test_after_a_crash_no_call_runs_on_the_new_state_until_the_model_is_told(run):
    after = {}
    for server in ("direct_thinking", "thinking"):
        assert [think(run.chat, server), think(run.chat, server)] == [1, 2]
        for pid in filter(process_exists, launches(run.folder, server)):
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda pid=pid: not process_exists(pid), "the server to end")
        after[server] = think(run.chat, server)

    assert isinstance(after["direct_thinking"], str)
    assert "The server's state is gone" in str(after["thinking"])
    assert think(run.chat, "thinking") == 1


def test_a_command_starts_as_it_did(run):
    assert [think(run.chat, name) for name in ("direct_recording", "recording")] == [1, 1]

    def noted(suffix):
        files = (run.folder / "a folder" / f"{name}.{suffix}" for name in ("direct_recording", "recording"))
        return [file.read_text().splitlines() for file in files]

    direct, through = noted("words")
    assert through == direct == [str(run.folder / "a folder"), *(f"[{word}]" for word in AWKWARD_WORDS)]
    direct, through = map(set, noted("env"))
    through.discard("LC_CTYPE=C.UTF-8")  # Python sets this where there is no locale
    assert through == direct >= {f"NOTES_KEY={KEY}", "PLAIN=a b"}


def test_a_server_at_a_url_gets_the_headers_that_the_host_fills_in(run):
    for server in ("direct_remote", "remote"):
        shown = run.chat.call(server, "whoami")
        assert (member_of(shown, "x-key"), member_of(shown, "x-plain")) == (KEY, "a b")
