"""The client that the conformance suite starts: a plain legacy host, with `mcp-era-gateway stdio` before the server.

The host knows nothing of HTTP, OAuth or the modern era, so all that the suite checks there is the gateway's work.
"""

import fcntl
import itertools
import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from urllib.parse import urljoin

SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
ARGUMENTS = {"add_numbers": {"a": 5, "b": 3}}
# The suite's issuer agrees at once, so a browser has only to follow its redirect.
BROWSER = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"


def oauth_settings(url, folder):
    """What an operator would write down from the scenario's context."""
    settings = {name: CONTEXT[name] for name in ("client_id", "client_secret") if name in CONTEXT}
    if "client-credentials" in SCENARIO:
        key = {"private_key": CONTEXT["private_key_pem"]} if "private_key_pem" in CONTEXT else {}
        return settings | key | {"grant": "client_credentials"}
    if assertion := CONTEXT.get("idp_id_token") or CONTEXT.get("valid_jwt"):
        with urllib.request.urlopen(urljoin(url, "/.well-known/oauth-protected-resource/mcp")) as document:
            [issuer] = json.load(document)["authorization_servers"]
        if "idp_client_id" in CONTEXT:
            provider = {"token_url": CONTEXT["idp_token_endpoint"], "client_id": CONTEXT["idp_client_id"]}
            settings["identity_provider"] = provider
        return settings | {"grant": "jwt_bearer", "assertion": assertion, "issuer": issuer}
    document = "https://conformance-test.local/client-metadata.json"  # the suite compares it, and nobody fetches it
    return settings | {"client_metadata_url": document, "token_folder": str(folder)}


class Host:
    def __init__(self, gateway):
        self._gateway, self._ids = gateway, itertools.count(1)

    def send(self, **message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self._gateway.stdin, flush=True)

    def request(self, method, **params):
        self.send(id=next(self._ids), method=method, params=params)
        for message in map(json.loads, self._gateway.stdout):
            if "method" not in message:
                print(method, json.dumps(message)[:500], file=sys.stderr)
                return message.get("result")
            if message["method"] == "elicitation/create":
                fields = message["params"]["requestedSchema"]["properties"]
                content = {name: field.get("default", True) for name, field in fields.items()}
                self.send(id=message["id"], result={"action": "accept", "content": content})
        return None

    def play(self):
        capabilities = {"elicitation": {}, "sampling": {}, "roots": {}}
        info = {"name": "host", "version": "1"}
        if not self.request("initialize", protocolVersion="2025-11-25", capabilities=capabilities, clientInfo=info):
            return False
        self.send(method="notifications/initialized")
        listed = self.request("tools/list")
        tools = {tool["name"]: tool for tool in (listed or {}).get("tools", [])}
        calls = [{"name": name, "arguments": ARGUMENTS.get(name, {})} for name in tools]
        if "json_schema_echo" in tools:
            schema = tools["json_schema_2020_12_tool"]["inputSchema"]
            calls = [{"name": "json_schema_echo", "arguments": {"schema": schema}}]
        for call in CONTEXT.get("toolCalls", calls):
            self.request("tools/call", **call)
        return listed is not None


def main(url, folder):
    is_modern = os.environ["MCP_CONFORMANCE_PROTOCOL_VERSION"] >= "2026"
    upstream = {"url": url, "era": "prefer-modern" if is_modern else "auto", "oauth": oauth_settings(url, folder)}
    (config := folder / "config.json").write_text(json.dumps({"upstream": upstream, "timeouts": {"probe": 30}}))
    (browser := folder / "browser").write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{BROWSER}" "$1"\n')
    browser.chmod(0o700)
    command, pipe = [sys.executable, "-m", "gateway", "stdio", "--config", config], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=os.environ | {"BROWSER": str(browser)}
    ) as gateway:
        return Host(gateway).play()


locks, server_url = sys.argv[1:]
# The suite starts all its scenarios at once. They take turns here, or the gateways would run into their time limits.
with Path(locks, str(os.getpid() % 3)).open("w") as lock, tempfile.TemporaryDirectory() as temporary:
    fcntl.flock(lock, fcntl.LOCK_EX)
    sys.exit(0 if main(server_url, Path(temporary)) else 1)
