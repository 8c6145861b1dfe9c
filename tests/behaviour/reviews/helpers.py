"""A server that asks what it is told to, and the people and programs around a review."""

import asyncio
import html
import itertools
import json
import re
from dataclasses import dataclass

from aiohttp import web

from tests.behaviour.policy.helpers import asking
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN, form, text

LEGACY = "2025-11-25"
UI = "io.modelcontextprotocol/ui"
APPS_AND_NO_FORMS = {"extensions": {UI: {"mimeTypes": ["text/html;profile=mcp-app"]}}}
VIEW = "mcp-era-gateway/review"
MARKUP = '<img src="missing" onerror="document.body.remove()"><b>bold</b>'


async def reviewed(rig, revision=LEGACY, access="link", settings=None):
    """A server whose tools `deploy` and `rollback` ask `arguments.ask`, behind a gateway with reviews."""
    server = await asking_server(rig, revision)
    await rig.serve(server, {"review.access": access} | (settings or {}))
    return server


async def asking_server(rig, revision=LEGACY):
    server = await rig.server(revision)
    server.tools = {"deploy": asking(server), "rollback": asking(server)}
    return server


def elicit(message, properties, required=()):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return ["elicitation/create", {"message": message, "requestedSchema": schema}]


async def impatient_server(rig, reason="Request timed out", fails=True):
    """Its first call gives up when `gives_up` is set. Later ones wait, and say what they were answered."""
    server, calls = await rig.server(LEGACY), itertools.count()
    server.gives_up, server.message = asyncio.Event(), "Sure?"

    @server.tool
    async def deploy(turn):
        if next(calls):
            return text(json.dumps((await turn.ask("elicitation/create", form(server.message)))["result"]))
        await turn.send({"id": "q", "method": "elicitation/create", "params": form(server.message)})
        await server.gives_up.wait()
        if reason is not None:
            await turn.notify("notifications/cancelled", {"requestId": "q", "reason": reason})
        return text("gave up", isError=fails)

    server.tools["other"] = deploy
    return server


async def give_up(rig, server):
    await rig.clock.advance(60)
    server.gives_up.set()
    await until(lambda: rig.clock.has_timer(539))


async def client_of(rig, revision=MODERN, capabilities=None, headers=None, **options):
    """With no capabilities unless some are given."""
    if revision == MODERN:
        return rig.modern(capabilities or {}, headers, **options)
    return await rig.legacy(revision, capabilities or {}, headers, **options)


def details(reply):
    """The block of JSON in a result that is not the tool's own."""
    result = getattr(reply, "result", reply)
    assert result["isError"] is True, result
    return json.loads(result["content"][1]["text"])


def hitl(reply):
    assert details(reply)["status"] == "human_input_required"
    return details(reply)["hitl"]


def answers(reply):
    """What the server says that it was answered. Before 2025-06-18, structured content arrives as text."""
    result = reply.result
    assert not result.get("isError"), result
    return (result.get("structuredContent") or json.loads(result["content"][1]["text"]))["answers"]


async def await_review(client, case):
    return await client.call("await_review", {"case_id": case["case_id"]})


@dataclass
class Page:
    http: object
    url: str
    status: int
    headers: dict
    html: str

    @classmethod
    async def open(cls, http, url, method="GET", **options):
        async with http.request(method, url, **options) as response:
            return cls(http, str(response.url), response.status, response.headers, await response.text())

    @property
    def text(self):
        body = self.html.partition("<body>")[2]
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())

    @property
    def hidden(self):
        return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', self.html))

    async def press(self, action="accept", *, at=None, headers=None, **entries):
        data = self.hidden | {"action": action} | entries
        return await Page.open(self.http, at or self.url, "POST", data=data, headers=headers)


async def decide(rig, link, action="accept", **entries):
    page = await (await Page.open(rig.http, link)).press(action, **entries)
    assert page.status == 200, page.text
    return page


class Webhook:
    """Takes the gateway's requests, and answers them with `status`."""

    def __init__(self):
        self.status, self.headers, self.requests = 204, {}, []

    async def start(self, rig):
        runner = web.ServerRunner(web.Server(self._serve, access_log=None), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        rig.stack.push_async_callback(runner.cleanup)
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/hooks/secret-path"
        return self

    async def _serve(self, request):
        self.requests.append((request.headers, await request.read()))
        return web.Response(status=self.status, headers=self.headers)

    async def message(self, number=1):
        await until(lambda: len(self.requests) >= number)
        return json.loads(self.requests[number - 1][1])


def fake_browser(folder):
    """A program for BROWSER, and the file to which it adds each address that it is given."""
    program, opened = folder / "browser", folder / "opened"
    opened.touch()
    program.write_text(f'#!/bin/sh\necho "this must not reach the protocol"\necho "$1" >> "{opened}"\n')
    program.chmod(0o755)
    return str(program), opened


async def try_all_that_the_model_saw(rig, client):
    """Opens a review, and then tries each address and each word outside `_meta` as a way to accept it."""
    replies = [await client.request("tools/list"), await client.call("deploy", {"ask": ["form"]})]
    case = hitl(replies[1])
    waiting = asyncio.create_task(await_review(client, case))
    await until(lambda: waiting.done() or rig.clock.has_timer(7))
    await rig.clock.advance(7)
    replies += [await waiting, await client.call("deploy", {"ask": ["form"]})]
    seen = json.dumps([{name: value for name, value in reply.result.items() if name != "_meta"} for reply in replies])
    if uri := replies[0].result["tools"][2].get("_meta", {}).get("ui", {}).get("resourceUri"):
        seen += (await client.request("resources/read", {"uri": uri})).result["contents"][0]["text"]
    addresses = {address for address in re.findall(r'http://[^\s"\\]+', seen) if "/reviews/" in address}
    for address in addresses:
        page = await Page.open(rig.http, address, allow_redirects=False)
        seen += page.html + str(page.headers)
    bare = case["poll_url"].removesuffix("/status")
    for word in {"", *re.findall(r"[\w-]{16,}", seen)}:
        given = {"key": word, "number": 1, "action": "accept"}
        for address in (*addresses, f"{bare}?key={word}"):
            await Page.open(rig.http, address, "POST", data=given | {"field0": "model"}, allow_redirects=False)
        tried = await client.call("answer_review", given | {"case_id": case["case_id"], "content": {"answer": "model"}})
        assert "key" not in tried.messages[-1].get("result", {}).get("_meta", {}).get(VIEW, {})
    return case
