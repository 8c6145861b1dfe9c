"""Servers and clients that the tests of authentication and limits share."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from tests.support.scripted_clients import accept
from tests.support.scripted_server import MODERN, form, text

LEGACY = "2025-11-25"
YES = {"answer": accept(answer="yes")}
ALICE, BOB = "alice-0123456789abcdef", "bob-0123456789abcdef"
KEYS = {"auth.keys": {"alice": ALICE, "bob": BOB}}
AS_ALICE, AS_BOB = {"Authorization": f"Bearer {ALICE}"}, {"X-API-Key": BOB}
CHILD = [sys.executable, Path(__file__).with_name("environment_server.py")]

each_server = pytest.mark.parametrize("revision", [LEGACY, MODERN])
each_client = pytest.mark.parametrize("era", ["legacy", "modern"])


async def tool_server(rig, revision=LEGACY):
    """`hello` answers, `deploy` asks first, and `wait` runs until `server.release` is set."""
    server = await rig.server(revision)
    server.release = asyncio.Event()

    @server.tool
    async def hello(turn):
        return text("hello")

    @server.tool
    async def wait(turn):
        await server.release.wait()
        return text("released")

    @server.tool
    async def deploy(turn):
        if revision != MODERN:
            answer = (await turn.ask("elicitation/create", form())).get("result", {})
        elif (answer := turn.params.get("inputResponses", {}).get("answer")) is None:
            question = {"method": "elicitation/create", "params": form()}
            return {"resultType": "input_required", "inputRequests": {"answer": question}, "requestState": "own"}
        return text(answer.get("content", {}).get("answer", "no"))

    return server


def routes_file(folder, **routes):
    (file := folder / "routes.json").write_text(json.dumps({"routes": routes}))
    return file


async def connect(rig, era, headers=None):
    return await rig.legacy(headers=headers) if era == "legacy" else rig.modern(headers=headers)


def address(rig, path):
    return f"http://{rig.gateway.address}{path}"


async def open_old_stream(rig, headers=None):
    """An HTTP+SSE stream, and the address to post to."""
    stream = await rig.http.get(address(rig, "/sse"), headers=headers)
    assert stream.status == 200
    endpoint = (await stream.content.readuntil(b"\n\n")).decode().partition("data: ")[2].strip()
    return stream, address(rig, endpoint)
