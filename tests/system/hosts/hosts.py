"""Four real hosts, each in a home folder of its own, with an empty environment and a scripted model.

A test takes the model's part: `chat.call` has the host call a tool, and returns what the host then shows the model.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import tomlkit

from tests.support.peers import npm_program
from tests.support.processes import PATIENCE_SECONDS, wait_until
from tests.support.tools import require_node
from tests.system.hosts.model import ChatCompletions, GenerateContent, Responses, ScriptedModel

# A host starts all its servers at once, on a machine that may be busy with other tests.
START_SECONDS = 2 * PATIENCE_SECONDS


class Chat:
    def __init__(self, host):
        self._host = host
        self.prompt = self._next_prompt()

    def _next_prompt(self):
        host = self._host
        wait_until(lambda: not host.model.prompts.empty() or host.process.poll() is not None, host.name, START_SECONDS)
        assert not host.model.prompts.empty(), f"{host.name} has ended\n{host.log.read_text()[-5000:]}"
        return host.model.prompts.get()

    def tools(self, server):
        prefix = self._host.tool_prefix.format(server)
        return {name.removeprefix(prefix): tool for name, tool in self.prompt.tools.items() if name.startswith(prefix)}

    def call(self, server, tool, /, **arguments):
        self._host.model.replies.put((self.tools(server)[tool], arguments))
        self.prompt = self._next_prompt()
        return re.sub(r"^Wall time: .*\nOutput:\n", "", self.prompt.last_result)  # Codex's heading

    def end_turn(self):
        self._host.model.replies.put((None, None))


class Host:
    """`answer` is the person at the host: it gets the parameters of each form, and returns the response."""

    def __init__(self, folder):
        self.home, self.project, self.log = folder / "home", folder / "project", folder / "host.log"
        self.project.mkdir()
        self.file = self.home / self.settings_file
        self.file.parent.mkdir(parents=True)
        self.process = None
        self.model = ScriptedModel(self.api)
        self.variables = {"HOME": str(self.home), "PATH": f"{Path(require_node(22)).parent}:/usr/bin:/bin"}
        self.variables |= self.own_variables()
        self.answer = lambda form: {"action": "cancel"}
        self._responses, self._ids = {}, itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self.model.__exit__()

    def own_variables(self):
        return {}

    def write(self, servers):
        self.file.write_text(json.dumps(self.settings(servers), indent=2))

    def wrap(self, *options):
        command = [sys.executable, "-m", "gateway", "wrap", "--host", self.name, "--yes", *map(str, options)]
        done = subprocess.run(command, env=self.variables, cwd=self.project, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def _start(self, *arguments, **streams):
        with self.log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | streams
            self.process = subprocess.Popen(
                [*self.command(), *arguments], env=self.variables, cwd=self.project, start_new_session=True, **streams
            )

    def stop(self):
        if self.process is None:
            return
        with contextlib.suppress(ProcessLookupError), self.process:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process = None

    def headless(self, *options):
        """One chat, with nobody there."""
        self._start(*self.headless_arguments, *options)
        return Chat(self)

    def serve(self):
        """Starts the host as an editor does, which speaks JSON-RPC to it and can open several chats."""
        self._start(*self.serving_arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        threading.Thread(target=self._read, args=[self.process.stdout], daemon=True).start()
        greeting = {"protocolVersion": 1, "clientCapabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        self._request("initialize", **greeting).result(START_SECONDS)

    def _send(self, **message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.process.stdin, flush=True)

    def _request(self, method, **params):
        number = next(self._ids)
        self._responses[number] = response = Future()
        self._send(id=number, method=method, params=params)
        return response

    def _read(self, lines):
        with contextlib.suppress(ValueError), self.log.open("a", buffering=1) as log:  # `stop` closes the pipe
            for line in lines:
                log.write(line)
                message = json.loads(line) if line.startswith("{") else {}
                if "method" in message and "id" in message:
                    self._send(id=message["id"], result=self.answer(message["params"]))
                elif "error" in message:
                    self._responses[message["id"]].set_exception(AssertionError(message["error"]))
                elif "result" in message:
                    self._responses[message["id"]].set_result(message["result"])

    # All but Codex speak the Agent Client Protocol.
    serving_arguments = ("--acp", "--yolo")

    def new_chat(self):
        session = self._request("session/new", cwd=str(self.project), mcpServers=[]).result(START_SECONDS)
        self._request("session/prompt", sessionId=session["sessionId"], prompt=[{"type": "text", "text": "Go."}])
        return Chat(self)


class Codex(Host):
    name, settings_file, api, tool_prefix = "codex", ".codex/config.toml", Responses(), "mcp__{}__"
    headless_arguments = ("exec", "--skip-git-repo-check", "Go.")
    serving_arguments = ("app-server",)

    def command(self):
        return npm_program("hosts", "codex")

    def write(self, servers):
        provider = {"name": "scripted", "base_url": self.model.url, "wire_api": "responses"}
        common = {"startup_timeout_sec": START_SECONDS, "default_tools_approval_mode": "approve"}
        settings = {
            "model": "scripted",
            "model_provider": "scripted",
            "mcp_optional_startup_grace_ms": 0,  # otherwise a chat begins without the servers that take over a second
            "check_for_update_on_startup": False,
            "model_providers": {"scripted": provider},
            "analytics": {"enabled": False},
            "feedback": {"enabled": False},
            "otel": {"metrics_exporter": "none"},
            "features": dict.fromkeys(("apps", "plugins", "daemon_auto_start", "shell_snapshot"), False),
            "mcp_servers": {name: entry | common for name, entry in servers.items()},
        }
        self.file.write_text(tomlkit.dumps(settings))

    def remote(self, url, variable):
        return {"url": url, "http_headers": {"X-Plain": "a b"}, "env_http_headers": {"X-Key": variable}}

    def passing(self, variable):
        return {"env_vars": [variable]}

    def new_chat(self):
        options = {"cwd": str(self.project), "approvalPolicy": "on-request"}
        thread = self._request("thread/start", **options).result(START_SECONDS)["thread"]
        self._request("turn/start", threadId=thread["id"], input=[{"type": "text", "text": "Go."}])
        return Chat(self)


class Gemini(Host):
    name, settings_file, api, tool_prefix = "gemini", ".gemini/settings.json", GenerateContent(), "mcp_{}_"
    headless_arguments = ("--yolo", "--prompt", "Go.")
    signs_in_with = "gemini-api-key"

    def command(self):
        return npm_program("hosts", self.name)

    def own_variables(self):
        return {"GOOGLE_GEMINI_BASE_URL": self.model.url, "GEMINI_API_KEY": "made-up", "GEMINI_CLI_NO_RELAUNCH": "1"}

    def settings(self, servers):
        return {
            "model": {"name": "gemini-2.5-flash"},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "security": {"folderTrust": {"enabled": False}, "auth": {"selectedType": self.signs_in_with}},
            "mcpServers": {name: entry | {"timeout": 1000 * START_SECONDS} for name, entry in servers.items()},
        }

    def remote(self, url, variable):
        return {"httpUrl": url, "headers": {"X-Plain": "a b", "X-Key": f"${variable}"}}

    def passing(self, variable):
        return {"env": {variable: f"${{{variable}}}"}}


class Qwen(Gemini):
    name, settings_file, api, tool_prefix = "qwen", ".qwen/settings.json", ChatCompletions(), "mcp__{}__"
    signs_in_with = "openai"

    def own_variables(self):
        # Without the last, an editor's first chat begins before the servers' tools are known.
        switches = dict.fromkeys(("QWEN_CODE_NO_RELAUNCH", "QWEN_CODE_LEGACY_MCP_BLOCKING"), "1")
        return {"OPENAI_BASE_URL": self.model.url, "OPENAI_API_KEY": "made-up", **switches}

    def settings(self, servers):
        # Each of these asks the model something of its own after a turn.
        memory = dict.fromkeys(("enableManagedAutoMemory", "enableManagedAutoDream", "enableAutoSkill"), False)
        quiet = {"memory": memory, "ui": {"enableFollowupSuggestions": False}}
        return (
            super().settings(servers)
            | quiet
            | {"model": {"name": "scripted"}, "tools": {"toolSearch": {"enabled": False}}}
        )


class Opencode(Host):
    name, settings_file, api, tool_prefix = "opencode", ".config/opencode/opencode.json", ChatCompletions(), "{}_"
    headless_arguments = ("run", "Go.")
    serving_arguments = ("acp",)

    def command(self):
        # Its own launcher needs an install script, which would only copy this file.
        system = "linux-arm64" if os.uname().machine == "aarch64" else "linux-x64-baseline"
        return npm_program("hosts", f"../opencode-{system}/bin/opencode")[1:]

    def own_variables(self):
        return {f"OPENCODE_DISABLE_{name}": "1" for name in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")}

    def settings(self, servers):
        options = {"baseURL": self.model.url, "apiKey": "made-up"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"scripted": {}}}
        return {
            "model": "scripted/scripted",
            "provider": {"scripted": provider},
            "autoupdate": False,
            "share": "disabled",
            "mcp": {name: self._entry(**entry) | {"timeout": 1000 * START_SECONDS} for name, entry in servers.items()},
        }

    def _entry(self, command=None, args=(), env=None, **rest):
        return {"type": "local", "command": [command, *args], "environment": env or {}, **rest} if command else rest

    def remote(self, url, variable):
        return {"type": "remote", "url": url, "headers": {"X-Plain": "a b", "X-Key": f"{{env:{variable}}}"}}

    def passing(self, variable):
        return {"env": {variable: f"{{env:{variable}}}"}}


HOSTS = {host.name: host for host in (Codex, Gemini, Opencode, Qwen)}
