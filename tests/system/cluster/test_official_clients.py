"""The official legacy clients, with each HTTP request on the next replica."""

import asyncio
import contextlib
import itertools

import pytest
from aiohttp import web

from tests.support.clients import call, run_client
from tests.support.scripted_clients import until
from tests.support.scripted_server import text
from tests.system.cluster.servers import legacy_server, modern_server

_OWN_HEADERS = ("connection", "transfer-encoding", "content-length")


async def round_robin(rig, gateways, before=None):
    turns = itertools.count()

    def copy(headers):
        return {name: value for name, value in headers.items() if name.lower() not in _OWN_HEADERS}

    async def proxy(request):
        body = await request.read()
        if before is not None:
            await before(body)
        url = gateways[next(turns) % len(gateways)].url
        async with rig.http.request(request.method, url, data=body, headers=copy(request.headers)) as reply:
            response = web.StreamResponse(status=reply.status, headers=copy(reply.headers))
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                async for data in reply.content.iter_any():
                    await response.write(data)
            return response

    runner = web.ServerRunner(web.Server(proxy, handler_cancellation=True, access_log=None), shutdown_timeout=0.01)
    await runner.setup()
    rig.stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"


@pytest.mark.parametrize(("name", "make_server"), [("py1", modern_server), ("ts1", legacy_server)])
async def test_questions_with_string_ids_are_answered_before_and_after_the_owner_drains(
    rig, replicas, name, make_server
):
    server = await make_server(rig)
    gateways = await replicas.start(server, 3, settings={"sessions.state": "none"})
    url = await round_robin(rig, gateways)

    @server.tool
    async def restart(turn):
        owner = gateways.pop(0)
        draining.append(asyncio.create_task(owner.drain()))
        await until(lambda: owner.cluster is None or owner.cluster.membership.is_draining)
        return text("restarted")

    draining, steps = [], [call("approve"), call("restart"), call("approve"), call("approve")]
    seen = await asyncio.to_thread(run_client, name, url, *steps, answers={"first": "a", "second": "b"})
    await asyncio.gather(*draining)
    assert seen.texts == ["a b", "restarted", "a b", "a b"]


@pytest.mark.parametrize("name", ["py1", "ts1"])
async def test_a_client_resumes_its_stream_when_the_replica_that_asked_has_stopped(rig, replicas, name):
    server = await modern_server(rig)
    a, b = await replicas.start(server, 2, {"drain.grace": 0, "store.lease": 1})
    gateways = [a]

    async def stop_before_the_first_answer(body):
        if gateways == [a] and b'"accept"' in body:
            await until(lambda: not a.routes["default"].needs_answers)
            gateways[0] = b
            await a.drain()

    url = await round_robin(rig, gateways, stop_before_the_first_answer)
    seen = await asyncio.to_thread(run_client, name, url, call("approve"), answers={"first": "a", "second": "b"})
    assert (seen.texts, gateways, len(server.got("tools/call"))) == (["a b"], [b], 3)
