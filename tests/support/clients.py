"""Drives the official clients, each in a process of its own.

| Name | SDK | Era |
|---|---|---|
| py1 | mcp 1.x | legacy |
| ts1 | @modelcontextprotocol/sdk 1.x | legacy |
| py2 | mcp 2.x | pinned to 2026-07-28 |
| ts2 | @modelcontextprotocol/client 2.x | pinned to 2026-07-28 |

For more than a fixed list of requests, use `mcp.Client(url, mode="2026-07-28")` in the test itself.
"""

import json
import sys
from dataclasses import dataclass

from tests.support.peers import PEERS, node_script, peer_program
from tests.support.processes import run

LEGACY_CLIENTS = ("py1", "ts1")
MODERN_CLIENTS = ("py2", "ts2")


def request(method, /, **params):
    """A step for `run_client`."""
    return {"method": method, "params": params}


def call(tool, /, **arguments):
    """A `tools/call` step for `run_client`."""
    return request("tools/call", name=tool, arguments=arguments)


@dataclass
class Transcript:
    """What a client saw, in wire spelling."""

    revision: str
    outcomes: list[dict]  # one for each step: {"result": ...} or {"error": {"code": ..., "message": ...}}
    questions: list[dict]  # {"method": ..., "params": ...}
    notifications: list[dict]

    @property
    def results(self):
        """Each step's result. Fails if a step ended in an error."""
        assert all("result" in outcome for outcome in self.outcomes), self.outcomes
        return [outcome["result"] for outcome in self.outcomes]

    @property
    def texts(self):
        """The text of each tool result, prompt or resource. Fails if a tool reported an error."""
        assert not any(result.get("isError") for result in self.results), self.results
        return ["\n".join(block["text"] for block in _blocks(result) if "text" in block) for result in self.results]

    def asked(self, method):
        """The parameters of each question with this method."""
        return [question["params"] for question in self.questions if question["method"] == method]

    def notified(self, method):
        """The parameters of each notification with this method."""
        return [message.get("params", {}) for message in self.notifications if message["method"] == method]


def _blocks(result):
    in_messages = [message["content"] for message in result.get("messages", [])]
    return [*result.get("content", []), *result.get("contents", []), *in_messages]


def run_client(
    name,
    address,
    *steps,
    capabilities=("elicitation", "sampling", "roots"),
    action="accept",
    answers=None,
    sample="sampled text",
    roots=("file:///project",),
    log_level=None,
    headers=None,
    env=None,
    negotiates=False,
):
    """Connects, sends the steps one after another, and returns a `Transcript`.

    `address` is a URL (HTTP+SSE if it ends in /sse, otherwise Streamable HTTP) or a command to run on stdio.
    With `env`, a Python client gives the command its whole environment and these variables, instead of a minimal one.
    With `negotiates`, ts2 chooses its era itself.
    Every elicitation, form or URL, gets `action`; an accepted form gets those `answers` that it has fields for.
    Every sampling request gets the text `sample`. It blocks: from async code, use `asyncio.to_thread`.
    """
    if isinstance(address, str):
        server = {"transport": "sse" if address.endswith("/sse") else "http", "url": address}
    else:
        server = {"transport": "stdio", "command": list(address)}
    script = {
        **server,
        "steps": steps,
        "capabilities": list(capabilities),
        "action": action,
        "answers": answers or {},
        "sample": sample,
        "roots": list(roots),
        "logLevel": log_level,
        "headers": headers or {},
        "negotiates": negotiates,
        "passesEnvironment": env is not None,
    }
    done = run(_driver(name), stdin=json.dumps(script), env=env)
    sys.stderr.write(done.stderr)  # pytest shows it when the test fails; a stdio server's logs are in it
    return Transcript(**json.loads(done.stdout))


def _driver(name):
    if name.startswith("ts"):
        return node_script(f"{name}_client.mjs")
    return [peer_program("mcp1") if name == "py1" else sys.executable, PEERS / f"{name}_client.py"]
