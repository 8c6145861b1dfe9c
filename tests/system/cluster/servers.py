"""Scripted servers whose tool `approve` asks twice, and reports progress after each answer."""

import asyncio
import json

from aiohttp import web

from tests.support.scripted_server import MODERN, form, text


async def legacy_server(rig):
    server = await rig.server()
    server.fields = ["first", "second"]

    @server.tool
    async def approve(turn):
        given = []
        for field in list(server.fields):
            answer = (await turn.ask("elicitation/create", form("Sure?", field)))["result"]
            given.append(answer["content"][field] if answer["action"] == "accept" else answer["action"])
            if token := turn.params.get("_meta", {}).get("progressToken"):
                await turn.notify("notifications/progress", {"progressToken": token, "progress": len(given)})
        return text(" ".join(given))

    @server.tool
    async def echo(turn):
        return text("echo")

    return server


async def modern_server(rig):
    server = await rig.server(MODERN)
    server.finished = []

    @server.tool
    async def approve(turn):
        given = json.loads(turn.params.get("requestState", "[]"))
        given += [answer["content"][field] for field, answer in turn.params.get("inputResponses", {}).items()]
        if len(given) == 2:
            server.finished.append(turn.arguments.get("label"))
            return text(" ".join(given))
        field = ["first", "second"][len(given)]
        requests = {field: {"method": "elicitation/create", "params": form("Sure?", field)}}
        return {"resultType": "input_required", "inputRequests": requests, "requestState": json.dumps(given)}

    @server.tool
    async def level(turn):
        return text(str(turn.params["_meta"].get("io.modelcontextprotocol/logLevel")))

    return server


async def resumable_server(rig):
    """Its one call outlives its connection, and every stream of it gives event ids."""
    server = await rig.server()
    events, more = [], asyncio.Event()

    async def emit(message):
        events.append({"jsonrpc": "2.0", **message})
        more.set()
        more.clear()

    async def follow(request, after):
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        while not (after and "result" in events[after - 1]):
            if after == len(events):
                await more.wait()
            after += 1
            await stream.write(f"id: {after}\ndata: {json.dumps(events[after - 1])}\n\n".encode())
        return stream

    async def work(turn):
        answers = [await turn.session.ask("elicitation/create", form("Sure?", f), emit) for f in ("first", "second")]
        given = [next(iter(a["result"].get("content", {"": "cancel"}).values())) for a in answers]
        await emit({"id": turn.id, "result": text(" ".join(given))})

    @server.tool
    async def approve(turn):
        rig.stack.callback(asyncio.create_task(work(turn)).cancel)
        return await follow(turn.request, 0)

    async def resume(request, message):
        last = request.headers.get("Last-Event-ID")
        return await follow(request, int(last)) if last else None

    server.intercept, server.emit, server.follow = resume, emit, follow
    return server
