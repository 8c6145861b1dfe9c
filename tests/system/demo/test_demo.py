"""The demo as a process, with and without a terminal."""

import contextlib
import os
import pty
import re
import signal
import subprocess

import pytest

from tests.support.gateways import gateway_command

PROMPT = b"[y/n] "


def run_piped(**variables):
    done = subprocess.run(
        gateway_command("demo"), env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=200
    )
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


def run_at_terminal(*replies):
    """Each reply is typed at a prompt, or is a signal. Returns the exit status and the screen without colours."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(gateway_command("demo"), stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    try:
        for number, reply in enumerate(replies, 1):
            while screen.count(PROMPT) < number:
                screen += os.read(ours, 4096)
            if isinstance(reply, bytes):
                os.write(ours, reply)
            else:
                process.send_signal(reply)
        with contextlib.suppress(OSError):  # how Linux reports the end
            while chunk := os.read(ours, 4096):
                screen += chunk
        return process.wait(), re.sub(r"\x1b\[\d+m", "", screen.decode())
    finally:
        process.kill()
        os.close(ours)


def test_with_no_terminal_it_answers_by_itself_and_shows_both_sides_in_order():
    shown = run_piped(PYTHONIOENCODING="utf-8")
    rungs = [
        ("client" if found.start() == 1 else "server", found[1])
        for line in shown.splitlines()
        if (found := re.search(r"[─◀] (.+?) ─", line))
    ]
    assert rungs == [
        ("client", "tools/call"),
        ("server", "initialize (2025-11-25)"),
        ("server", "result (2025-11-25)"),
        ("server", "notifications/initialized"),
        ("server", "tools/call"),
        ("server", "elicitation/create"),
        ("client", "result: input_required"),
        ("client", "tools/call"),
        ("server", "result"),
        ("server", "result"),
        ("client", "result: complete"),
    ]
    assert shown.count('"Deployed v2.4."') == 2
    assert "ran the tool once" in shown
    assert max(map(len, shown.splitlines())) <= 80
    assert "\x1b" not in shown


def test_it_runs_in_any_environment():
    shown = run_piped(
        MCP_GATEWAY_STATE_KEYS="not a key",
        MCP_GATEWAY_LISTEN="nonsense",
        MCP_GATEWAY_CONFIG="missing.yaml",
        PYTHONIOENCODING="ascii",
    )
    assert shown.isascii()
    assert shown.count('"Deployed v2.4."') == 2


@pytest.mark.parametrize(
    ("typed", "answer", "ending"),
    [
        ([b"maybe\n", b"Y\n"], 'accept {"approve": true}', "Deployed v2.4."),
        ([b"no\n"], "decline", "Nothing was deployed."),
        ([b"\x04"], "cancel", "Nothing was deployed."),
    ],
    ids=["yes", "no", "end of input"],
)
def test_at_a_terminal_the_typed_answer_reaches_the_server(typed, answer, ending):
    status, screen = run_at_terminal(*typed)
    assert status == 0
    assert (screen.count(answer), screen.count(ending)) == (2, 2)


def test_an_interrupt_at_the_question_deploys_nothing():
    status, screen = run_at_terminal(signal.SIGINT)
    assert status == 1
    assert "Deployed" not in screen
    assert "Traceback" not in screen
