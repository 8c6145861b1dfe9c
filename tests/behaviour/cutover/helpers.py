"""A gateway whose files the test edits, and servers that say which they are."""

import json

from gateway.app import Gateway
from gateway.config.load import load_settings
from gateway.config.watching import SettingsSource
from tests.support.scripted_clients import accept
from tests.support.scripted_server import MODERN, form, text

LEGACY = "2025-11-25"
YES = {"answer": accept(answer="yes")}
STATE = "mcp-era-gateway/state"


class Deployment:
    """The files of one or more replicas. `edit` and `set_rules` reload them as SIGHUP does."""

    def __init__(self, rig, folder, **config):
        self.rig, self.gateways = rig, []
        self.config_file, self.rules_file = folder / "gateway.yaml", folder / "rules.yaml"
        self.config = {"listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0"}
        self.edit(**config)

    async def start(self, store=None):
        source = SettingsSource(self.config_file, lambda: load_settings({}, {}, self.config_file))
        gateway = Gateway(source.load(), self.rig.clock, store, source=source)
        self.rig.gateway = await self.rig.stack.enter_async_context(gateway)
        self.gateways.append(gateway)
        return self

    def write(self, **changes):
        """A server stands for its URL, and None removes a setting."""
        self.config = {name: value for name, value in (self.config | changes).items() if value is not None}
        self.config_file.write_text(json.dumps(self.config, default=lambda server: server.url))

    def edit(self, **changes):
        self.write(**changes)
        for gateway in self.gateways:
            gateway.reload()

    def set_rules(self, *rules):
        self.rules_file.write_text(json.dumps({"rules": rules}))
        self.edit(rules=self.rules_file.name)
        return self


async def named_server(rig, name, revision=LEGACY, port=0):
    """`where` and `look` give its name, and `look` only reads. `count` keeps state. `deploy` asks first."""
    server = await rig.server(revision, port)
    server.deployed = []

    async def where(turn):
        return text(name)

    async def count(turn):
        turn.session.state["count"] = turn.session.state.get("count", 0) + 1
        return text(str(turn.session.state["count"]))

    async def deploy(turn):
        if revision != MODERN:
            answer = (await turn.ask("elicitation/create", form())).get("result")
        elif (answer := turn.params.get("inputResponses", {}).get("answer")) is None:
            requests = {"answer": {"method": "elicitation/create", "params": form()}}
            return {"resultType": "input_required", "inputRequests": requests, "requestState": name}
        elif turn.params["requestState"] != name:
            return text("the state of another server", isError=True)
        server.deployed.append(answer)
        return text(name)

    async def list_tools(turn):
        hints = {tool: {"readOnlyHint": tool in server.read_only} for tool in server.tools}
        tools = [{"name": tool, "inputSchema": {"type": "object"}, "annotations": hints[tool]} for tool in hints]
        return {"tools": tools} | ({"ttlMs": 0, "cacheScope": "private"} if revision == MODERN else {})

    server.tools = {"where": where, "look": where, "count": count, "deploy": deploy}
    server.read_only, server.methods["tools/list"] = {"look"}, list_tools
    return server


async def client_of(rig, era, **options):
    return rig.modern(**options) if era == "modern" else await rig.legacy(**options)


async def begin_deploy(client):
    """Returns a function that approves the waiting call, and gives its last reply."""
    if hasattr(client, "retry"):
        asked = await client.call("deploy")
        assert asked.result["resultType"] == "input_required"
        return lambda: client.retry(asked, YES)
    reply = await client.open("tools/call", {"name": "deploy", "arguments": {}})
    question = await reply.next()

    async def approve():
        await client.answer(question, YES["answer"])
        return await reply.end()

    return approve


def was_told_of_loss(reply):
    return reply.result.get("_meta", {}).get(STATE) == "lost"


async def call_after_move(client, tool):
    """A conversation that has left a legacy server is first told of its state, and then sends the call again."""
    reply = await client.call(tool)
    return await client.call(tool) if was_told_of_loss(reply) else reply


def rejections(logs):
    return [line["problems"][0] for line in logs if line["event"] == "config_rejected"]
