"""A server with a little of everything, behind a gateway with rules."""

import json

import pytest

from tests.support.scripted_server import MODERN, form, text
from tests.support.tools import ROOT

LEGACY = "2025-11-25"
EXAMPLES = ROOT / "rules" / "examples"
every_pairing = pytest.mark.parametrize(
    ("era", "revision"), [(era, revision) for era in ("modern", "legacy") for revision in (LEGACY, MODERN)]
)
every_server = pytest.mark.parametrize("revision", [LEGACY, MODERN])

TOOL_PAGES = [["get_issue", "delete_repo"], ["drop_database"], ["srch", "search", "deploy", "rollback"]]
PROMPTS = ["review", "debug_dump"]
RESOURCES = ["docs://guide", "file:///srv/secrets/key", "file:///srv/public/a"]
TEMPLATES = ["file:///srv/{+path}", "file:///srv/secrets/{name}"]
QUESTIONS = {
    "form": ("elicitation/create", form()),
    "url": ("elicitation/create", {"mode": "url", "message": "Go", "url": "https://example.com/review"}),
    "roots": ("roots/list", {}),
    "sample": ("sampling/createMessage", {"messages": [], "maxTokens": 1}),
}


def asking(server):
    """A tool that asks `arguments.ask` one round at a time, and returns the answers as structured content."""

    async def tool(turn):
        wanted = [QUESTIONS[name] if isinstance(name, str) else name for name in turn.arguments.get("ask", [])]
        if server.revision != MODERN:
            answers = []
            for method, params in wanted:
                identified = params | {"elicitationId": "e1"} if "url" in params else params
                response = await turn.ask(method, identified)
                answers.append(response.get("result", response.get("error")))
                if "error" in response:
                    return text("refused", isError=True, structuredContent={"answers": answers})
        else:
            answers = json.loads(turn.params.get("requestState", "[]"))
            answers += turn.params.get("inputResponses", {}).values()
            if len(answers) < len(wanted):
                method, params = wanted[len(answers)]
                requests = {"answer": {"method": method, "params": params}}
                return {"resultType": "input_required", "inputRequests": requests, "requestState": json.dumps(answers)}
        return text(turn.params["name"], structuredContent={"answers": answers})

    return tool


async def shop(rig, revision=LEGACY):
    server = await rig.server(revision)
    server.tools = {name: asking(server) for page in TOOL_PAGES for name in page}

    def returning(make):
        async def handler(turn):
            return make(turn.params)

        return handler

    def tool_page(params):
        page = int(params.get("cursor", 0))
        more = {"nextCursor": str(page + 1)} if page + 1 < len(TOOL_PAGES) else {}
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOL_PAGES[page]], **more}

    def read(params):
        uris = RESOURCES if params["uri"] == "file:///srv" else [params["uri"]]
        return {"contents": [{"uri": uri, "text": "words"} for uri in uris]}

    makers = {
        "tools/list": tool_page,
        "prompts/list": lambda _: {"prompts": [{"name": name} for name in PROMPTS]},
        "prompts/get": lambda params: {"description": params["name"], "messages": []},
        "resources/list": lambda _: {"resources": [{"uri": uri, "name": "r"} for uri in RESOURCES]},
        "resources/templates/list": lambda _: {
            "resourceTemplates": [{"uriTemplate": t, "name": "t"} for t in TEMPLATES]
        },
        "resources/read": read,
        "completion/complete": lambda _: {"completion": {"values": ["public/a", "secrets/key"], "total": 2}},
    }
    server.methods = {method: returning(make) for method, make in makers.items()}
    return server


async def serve(rig, rules, revision=LEGACY, settings=None):
    """`rules` is a file, or the name of an example."""
    server = await shop(rig, revision)
    path = EXAMPLES / f"{rules}.yaml" if isinstance(rules, str) else rules
    await rig.serve(server, {"rules": str(path), **(settings or {})})
    return server


def rule_file(folder, *rules):
    path = folder / "rules.yaml"
    path.write_text("rules:\n" + "".join(f"  - {rule}\n" for rule in rules))
    return path


async def connect(rig, era, capabilities=None, headers=None):
    return rig.modern(capabilities, headers) if era == "modern" else await rig.legacy(LEGACY, capabilities, headers)


async def tool_pages(client):
    pages, params = [], {}
    while True:
        result = (await client.request("tools/list", params)).result
        pages.append([tool["name"] for tool in result["tools"]])
        if "nextCursor" not in result:
            return pages
        params = {"cursor": result["nextCursor"]}


async def converse(client, tool, ask, answer=None, **options):
    """Calls the tool, giving `answer` to each question. Returns the last reply, and the questions that came."""
    questions = []
    reply = await client.open("tools/call", {"name": tool, "arguments": {"ask": ask}}, **options)
    while message := await reply.next():
        if "method" in message and "id" in message:
            questions.append(message)
            await client.answer(message, answer)
        elif requests := message.get("result", {}).get("inputRequests"):
            questions += requests.values()
            more = {"requestState": reply.result["requestState"], "inputResponses": dict.fromkeys(requests, answer)}
            reply = await client.open("tools/call", reply.params | more, **options)
    return reply, questions


def answers_in(reply):
    return reply.result["structuredContent"]["answers"]


def declared(server):
    """The client capabilities that the server was told, each set once."""
    told = [session.handshake["capabilities"] for session in server.sessions.values()]
    calls = server.got("tools/call") + server.got("tools/list")
    metas = [item.message["params"].get("_meta", {}) for item in calls]
    told += [meta[key] for meta in metas if (key := "io.modelcontextprotocol/clientCapabilities") in meta]
    return [capabilities for index, capabilities in enumerate(told) if capabilities not in told[:index]]
