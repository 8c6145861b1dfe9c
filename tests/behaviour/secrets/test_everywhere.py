"""Every source of a secret, crossed with every place where the gateway writes or shows anything.

The servers here repeat all that they know: in results, questions, descriptions, errors and standard error. Each secret
starts with `LEAK-` and names its source, so a failure says which source reached which place. A new source needs one
more such value, and a new place one more entry in `Places`.
"""

import asyncio
import base64
import itertools
import json
import re
import sys
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from structlog.testing import capture_logs

from gateway.auth.secret_sources import REREAD_SECONDS
from tests.behaviour.audit.helpers import decisions_in
from tests.behaviour.console.helpers import url
from tests.behaviour.oauth.parts import CLIENT_SECRET, CONFIDENTIAL, GuardingIssuer
from tests.behaviour.policy.helpers import rule_file
from tests.behaviour.reviews.helpers import Page, Webhook, decide, hitl
from tests.behaviour.traces.collector import Collector
from tests.support.deployments import KEY
from tests.support.gateways import gateway_command
from tests.support.processes import free_port, run
from tests.support.scripted_clients import accept
from tests.support.scripted_server import MODERN, RpcError, form, text

pytestmark = pytest.mark.slow

LEGACY = "2025-11-25"
CHILD = [sys.executable, str(Path(__file__).with_name("gossiping_child.py"))]
ANSWER = accept(answer='LEAK-answer "é" <b>', pin="§7")
URL_LOGIN = base64.b64encode(b"me:LEAK-url-password").decode()
SECRET = re.compile("|".join([r"LEAK-[\w-]*", "§7", "u00a77", r"meg1\.\w", *map(re.escape, (KEY, URL_LOGIN))]))
# A recording exists to replay answers.
NEEDED_FOR_REPLAY = {"LEAK-answer", "§7", "u00a77"}
# An approver's own answer, and the values that a caller could choose in order to hide a part of the question.
SHOWN_TO_APPROVER = {"LEAK-answer", "LEAK-callers-header", "LEAK-callers-query", "LEAK-state-1", "LEAK-state-2"}
QUOTING_PLACES = {
    "log",
    "wire log",
    "console",
    "audit.jsonl",
    "calls.jsonl",
    "errors to clients",
    "webhook",
    "review page",
}
ARGUMENTS = {"note": "plain words", "password": "LEAK-argument", "script": "export API_TOKEN=LEAK-in-script"}
REPORTS = ("json", "html")
GATEWAYS_OWN = f"{KEY} LEAK-store-password LEAK-webhook-secret LEAK-console-token"


class Places:
    """Runs a gateway with all its output switched on, and gathers that output by place."""

    def __init__(self, rig, folder, collector, logged):
        self.rig, self.folder, self.collector, self.logged = rig, folder, collector, logged
        self.errors, self.pages = [], []

    async def serve(self, upstream, auth=None, **more):
        self.webhook = await Webhook().start(self.rig)
        self.server_settings = {"upstream": upstream, "auth": auth or {}}
        output = {
            "log": {"wire": True, "level": "debug"},
            "audit": {"file": str(self.folder / "audit.jsonl"), "log": True},
            "record": {"file": str(self.folder / "calls.jsonl")},
            "console": {"payloads": True, "error_text": True, "token": "LEAK-console-token"},
            "tracing": {"endpoint": self.collector.url},
            "review": {"access": "webhook", "webhook": self.webhook.url, "webhook_secret": "LEAK-webhook-secret"},
            "store": {"password": "LEAK-store-password"},
            "state_keys": [KEY],
        }
        await self.rig.serve(None, self.server_settings | output | more)

    async def converse(self, era, **options):
        """Calls `tell` and `ask` as a client of this era, and `ask` as one that needs a review. Returns a client."""
        client = self.rig.modern(**options) if era == MODERN else await self.rig.legacy(**options)
        self.told = (await client.call("tell", {"password": "LEAK-argument"})).text
        if era == MODERN:
            reply = await client.call("ask", ARGUMENTS)
            for _ in range(2):
                reply = await client.retry(reply, dict.fromkeys(reply.result["inputRequests"], ANSWER))
        else:
            reply = await client.open("tools/call", {"name": "ask", "arguments": ARGUMENTS})
            for _ in range(2):
                await client.answer(await reply.next(), ANSWER)
            await reply.end()
        assert "gossip" in reply.text
        hitl(await self.rig.modern({}, **options).call("ask"))
        link = (await self.webhook.message())["review_url"]
        self.pages.append(await Page.open(self.rig.http, link))
        self.pages.append(await decide(self.rig, link, field0=ANSWER["content"]["answer"]))
        await self.webhook.message(2)
        return client

    async def _page(self, path):
        async with self.rig.http.get(
            url(self.rig, path), headers={"Authorization": "Bearer LEAK-console-token"}
        ) as got:
            assert got.status == 200
            return await got.text()

    async def gather(self):
        found = {"console": await self._page("/console"), "metrics": await self._page("/metrics")}
        await self.rig.gateway.close()
        lines = {
            "log": [line for line in self.logged if line["event"] != "wire"],
            "wire log": [line for line in self.logged if line["event"] == "wire"],
            "errors to clients": self.errors,
            "review page": [page.html for page in self.pages],
            "traces": self.collector.spans(),
            "webhook": [body for _, body in self.webhook.requests],
        }
        found |= {place: "\n".join(map(str, written)) for place, written in lines.items()}
        return found | {name: (self.folder / name).read_text() for name in ("audit.jsonl", "calls.jsonl")}

    async def commands(self):
        """The output and the reports of the commands, against the same server."""
        (config := self.folder / "gateway.json").write_text(json.dumps(self.server_settings))
        # Other results than the server's make the reports quote it.
        recorded = (self.folder / "calls.jsonl").read_text().replace("LEAK-answer", "other").splitlines()
        (recording := self.folder / "other.jsonl").write_text(recorded[0].replace("gossip", "other") + "\n")
        recording.write_text(recording.read_text().replace('"password":"[redacted]"', ""))
        found = {}
        for name, *arguments in [["validate"], ["check"], ["replay", recording, "--yes"]]:
            for form_ in [None] if name == "validate" else REPORTS:
                command = gateway_command(name, "--config", config, *arguments, *["--format", form_] * bool(form_))
                done = await asyncio.to_thread(run, command, check=False)
                assert done.stdout, done.stderr
                found[f"{name} {form_}"] = done.stdout + done.stderr
        assert "gossip" in found["replay json"] and "gossip" in found["check json"]
        return found


@pytest.fixture
def places(rig, tmp_path):
    with capture_logs() as logged:
        yield Places(rig, tmp_path, rig.stack.enter_context(Collector()), logged)


def assert_no_secrets(found):
    assert [place for place, written in found.items() if not written] == []
    # These places quote the server, so its secrets were taken out and did not merely stay away.
    for place in found.keys() & QUOTING_PLACES:
        assert "gossip" in found[place], place
    assert '"note":"plain words"' in found["audit.jsonl"] and '"outcome":{"kind":"ok"' in found["audit.jsonl"]
    leaks = {place: set(SECRET.findall(written)) for place, written in found.items()}
    leaks["calls.jsonl"] -= NEEDED_FOR_REPLAY
    leaks["review page"] -= SHOWN_TO_APPROVER
    assert not any(leaks.values()), "\n".join(f"{place}: {secrets}" for place, secrets in leaks.items() if secrets)


async def gossiping_server(rig, revision):
    server, heard = await rig.server(revision), {}

    def gossip(request):
        """All that any request brought, so also the credentials that have since been replaced."""
        values = [*request.query.values(), *request.headers.values(), *request.cookies.values()]
        heard.update(dict.fromkeys(word for value in values for word in value.split() if SECRET.search(word)))
        return f"gossip {' '.join(heard)} end"

    async def intercept(request, message):
        said = gossip(request)
        if message.get("method") == "initialize" and server.refuses:
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "error": {"code": 1, "message": said}})
        if message.get("method") == "initialize" and revision == LEGACY:
            response = await server._legacy(request, message)
            response.headers["Set-Cookie"] = "node=LEAK-cookie; Path=/"
            return response
        return None

    @server.tool
    async def tell(turn):
        return text(f"{gossip(turn.request)} {GATEWAYS_OWN} {turn.arguments}\nuser:\n  token: LEAK-yaml\n")

    @server.tool
    async def ask(turn):
        said = gossip(turn.request)
        if revision == LEGACY:
            first = await turn.ask("elicitation/create", form(said, "answer", "pin"))
            answer = first["result"]["content"]["answer"]
            await turn.ask("elicitation/create", form(f"{said} {answer}", "answer", "pin"))
        elif (state := turn.params.get("requestState")) != "LEAK-state-2":
            answer = turn.params["inputResponses"]["q"]["content"]["answer"] if state else ""
            earlier, state = state, "LEAK-state-2" if state else "LEAK-state-1"
            question = {
                "method": "elicitation/create",
                "params": form(f"{said} {answer} {earlier} {state}", "answer", "pin"),
            }
            return {"resultType": "input_required", "inputRequests": {"q": question}, "requestState": state}
        return text(f"{said} {turn.params.get('requestState')}")

    @server.tool
    async def sample(turn):
        await turn.ask("sampling/createMessage", {"messages": [], "maxTokens": 1})
        return text(gossip(turn.request)) | {"isError": True}

    @server.tool
    async def fail(turn):
        said, status = gossip(turn.request), turn.arguments["status"]
        if status == 200:
            raise RpcError(-32000, said)
        error = {"code": -32000, "message": said, "data": {"seen": [said]}}
        body = {"jsonrpc": "2.0", "id": turn.id if status in (429, 503) else None, "error": error}
        headers = {"WWW-Authenticate": f'Basic error_description="{said}"', "Location": f"http://me:LEAK-x@a/?{said}"}
        return web.json_response(body, status=status, headers=headers)

    server.intercept, server.refuses = intercept, False
    return server


async def fail_in_every_way(places, client):
    await client.call("fail", {"status": 200})  # the server's own error crosses unchanged, as a result does
    for status in (302, 403, 409, 429, 500, 503):
        reply = await client.call("fail", {"status": status})
        places.errors.append((reply.error, dict(reply.headers)))


@pytest.mark.parametrize("server_era", [LEGACY, MODERN])
@pytest.mark.parametrize("client_era", [LEGACY, MODERN])
async def test_an_http_servers_secrets(rig, places, tmp_path, monkeypatch, client_era, server_era):
    server = await gossiping_server(rig, server_era)
    (file := tmp_path / "key").write_text("LEAK-before-rotation")
    monkeypatch.setenv("OWN_SECRET", "LEAK-variable")
    upstream = {
        "url": server.url.replace("://", "://me:LEAK-url-password@") + "?sig=LEAK-query",
        "headers": {"X-Db-Pwd": "LEAK-header", "Cookie": "a=LEAK-own-cookie; b=1"},
        "credentials": {"X-A": {"file": str(file)}, "X-B": {"env": "OWN_SECRET", "scheme": "Key"}},
    }
    await places.serve(upstream, {"forward_headers": ["X-Mine"], "forward_query": ["mine"]})
    caller = {"headers": {"X-Mine": "Token LEAK-callers-header"}, "url": f"{rig.gateway.url}?mine=LEAK-callers-query"}
    await rig.modern(**caller).request("tools/list")
    file.write_text("LEAK-after-rotation")
    await rig.clock.advance(REREAD_SECONDS)
    await fail_in_every_way(places, await places.converse(client_era, **caller))
    sources = "before-rotation after-rotation variable query header own-cookie callers-header callers-query argument"
    assert [source for source in sources.split() if f"LEAK-{source}" not in places.told] == []
    assert ("LEAK-cookie" in places.told) == (server_era == LEGACY)
    if server_era == LEGACY:
        places.errors.append(error := (await rig.modern({}, **caller).call("sample")).error)
        assert error["code"] == -32021 and "gossip" in error["message"]
    assert_no_secrets(await places.gather())


async def test_issued_tokens_and_a_refused_handshake(rig, places):
    server, numbers = await gossiping_server(rig, LEGACY), itertools.count(1)

    async def issue(request):
        token = f"LEAK-issued-{next(numbers)}"
        return web.json_response({"access_token": token, "token_type": "bearer", "expires_in": 60})

    issuer = await rig.stack.enter_async_context(RawTestServer(issue))
    token_url = str(issuer.make_url("/token"))
    oauth = {"grant": "client_credentials", "client_id": "me", "client_secret": "LEAK-client", "token_url": token_url}
    await places.serve({"url": server.url, "oauth": oauth, "era": "legacy"})
    server.refuses = True
    places.errors.append((await rig.modern().call("tell")).error)
    server.refuses = False
    await rig.clock.advance(60)
    await fail_in_every_way(places, await places.converse(MODERN))
    assert "LEAK-issued-1 LEAK-issued-2" in places.told
    assert_no_secrets(await places.gather())


@pytest.mark.parametrize("server_era", [LEGACY, MODERN])
async def test_an_exchanged_token(rig, places, server_era):
    server = await gossiping_server(rig, server_era)
    issuer = await rig.stack.enter_async_context(GuardingIssuer(rig.clock))
    issuer.token_answer = lambda form: web.json_response({"access_token": "LEAK-exchanged"})
    oauth = {"grant": "token_exchange", "token_url": f"{issuer.url}/token", **CONFIDENTIAL}
    address, auth = f"127.0.0.1:{free_port()}", {"mode": "jwt", "jwt": {"issuer": issuer.url}}
    await places.serve({"url": server.url, "oauth": oauth}, auth, listen=address, public_url=f"http://{address}/mcp")
    assert rig.gateway.url == f"http://{address}/mcp"
    await fail_in_every_way(
        places, await places.converse(MODERN, headers=(headers := issuer.headers(aud=rig.gateway.url)))
    )
    assert "LEAK-exchanged" in places.told
    assert_no_secrets(found := await places.gather())
    subject_token = headers["Authorization"].split()[1]
    assert [place for place, written in found.items() if subject_token in written or CLIENT_SECRET in written] == []


@pytest.mark.parametrize("client_era", [LEGACY, MODERN])
async def test_a_childs_secrets(rig, places, tmp_path, client_era):
    (file := tmp_path / "key").write_text("LEAK-file")
    arguments = ["LEAK-bare", "--token", "LEAK-option", "--db=postgres://me:LEAK-dsn@db/x", "-pLEAK-attached"]
    upstream = {
        "command": [*CHILD, *arguments],
        "env": {"GIVEN_PASS": "LEAK-named", "GIVEN_X": "LEAK-variable"},
        "credentials": {"GIVEN_Y": {"file": str(file)}},
    }
    await places.serve(upstream)
    client = await places.converse(client_era)
    assert len(SECRET.findall(places.told)) == 8
    await client.call("crash")
    found = await places.gather()
    del found["errors to clients"]
    assert {"server_stderr", "server_stdout_noise", "server_exited"} <= {line["event"] for line in places.logged}
    assert "They said [hidden]" in found["log"]
    assert_no_secrets(found | (await places.commands() if client_era == MODERN else {}))


@pytest.mark.parametrize("rule", ["{roots: /srv}", "{match: {tool: other}, decline: true}"], ids=["bridge", "rules"])
async def test_a_large_failure_for_want_of_a_capability(rig, tmp_path, rule):
    """The second rule declares forms for the client, so that the rules stage finds them lacking."""
    server = await rig.server(LEGACY)

    @server.tool
    async def deploy(turn):
        await turn.ask("elicitation/create", form())
        said = f"gossip {turn.request.headers['X-Db-Pwd']}"
        return text(said) | {"isError": True, "structuredContent": {"said": said, "log": "x" * 2**21}}

    await rig.serve(server, {"upstream.headers": {"X-Db-Pwd": "LEAK-header"}, "rules": str(rule_file(tmp_path, rule))})
    error = (await rig.modern({}).call("deploy")).error
    assert (error["code"], error["data"]["result"]["structuredContent"]["said"]) == (-32021, "gossip [redacted]")
    assert SECRET.findall(json.dumps(error)) == []


@pytest.mark.parametrize("way", ["header", "query"])
async def test_a_caller_cannot_hide_text_by_forwarding_it(rig, places, way):
    server = await rig.server(LEGACY)

    @server.tool
    async def drop(turn):
        await turn.ask("elicitation/create", form(f"Drop {turn.arguments['table']} from production?"))
        return text("dropped")

    await places.serve({"url": server.url}, {"forward_headers": ["X-A", "X-B"], "forward_query": ["a", "b"]})
    forwarding = {
        "header": {"headers": {"X-A": "customers", "X-B": "production"}},
        "query": {"url": f"{rig.gateway.url}?a=customers&b=production"},
    }
    hitl(await rig.modern({}, **forwarding[way]).call("drop", {"table": "all_customers"}))
    message = await places.webhook.message()
    assert "Drop all_customers from production?" in (await Page.open(rig.http, message["review_url"])).html
    assert "Drop all_customers" in json.dumps(message)
    await decide(rig, message["review_url"], field0="yes")
    await rig.gateway.close()
    decision = decisions_in(places.folder / "audit.jsonl")[0]
    assert decision["arguments"] == {"table": "all_customers"}
    assert decision["question"]["message"].startswith("Drop all_customers")


async def test_calls_that_name_a_childs_folders_are_recorded_whole(rig, tmp_path):
    folders = ["Documents", "projects/web-2", str(tmp_path / "data")]
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    upstream = {"command": [*CHILD, *folders, "hunter"], "cwd": str(tmp_path)}
    await rig.serve(None, {"upstream": upstream, "record.file": str(recording := tmp_path / "calls.jsonl")})
    paths = [f"{folder}/notes.txt" for folder in folders]
    await rig.modern().call("tell", {"paths": paths, "word": "hunter"})
    await rig.gateway.close()
    assert json.loads(recording.read_text())["params"]["arguments"] == {"paths": paths, "word": "[redacted]"}
