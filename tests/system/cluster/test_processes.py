"""Real replicas, Redis and nginx."""

import asyncio
import itertools
import signal
from collections import Counter
from functools import partial

import pytest

from tests.support.deployments import KEY
from tests.support.processes import free_port
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import form, text
from tests.support.tools import require
from tests.system.cluster.servers import legacy_server, modern_server

CALLS, WORKERS = 1000, 10

# nginx keeps its defaults: it tries another replica only if the request was never sent.
NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off;
  client_body_temp_path {folder}/body; proxy_temp_path {folder}/proxy;
  fastcgi_temp_path {folder}/a; uwsgi_temp_path {folder}/b; scgi_temp_path {folder}/c;
  upstream gateways {{ {servers} }}
  server {{
    listen 127.0.0.1:{port};
    location / {{ proxy_pass http://gateways; proxy_http_version 1.1; proxy_set_header Host $http_host; }}
  }}
}}
"""


@pytest.fixture
def start_replica(start_gateway, start_redis):
    def start(upstream, *, port=None, **variables):
        env = {"MCP_GATEWAY_STATE_KEYS": KEY} | {f"MCP_GATEWAY_{name}": value for name, value in variables.items()}
        return start_gateway("--upstream", upstream, "--store", start.redis.url, env=env, port=port)

    start.redis = start_redis()
    return start


@pytest.fixture
def start_nginx(start_process, tmp_path):
    def start(ports):
        port, servers = free_port(), " ".join(f"server 127.0.0.1:{port} max_fails=0;" for port in ports)
        (tmp_path / "nginx.conf").write_text(NGINX.format(folder=tmp_path, servers=servers, port=port))
        start_process([require("nginx"), "-e", "stderr", "-c", tmp_path / "nginx.conf"], port=port)
        return f"http://127.0.0.1:{port}/mcp"

    return start


async def as_modern_client(rig, url):
    client = rig.modern(url=url)

    async def approve(label):
        reply = await client.call("approve", {"label": label})
        for field in ("first", "second"):
            reply = await client.retry(reply, {field: accept(**{field: f"{field}-{label}"})})
        return reply.text

    return approve


async def as_legacy_client(rig, url):
    client = await rig.legacy(url=url)

    async def approve(label):
        reply = await client.open("tools/call", {"name": "approve", "arguments": {"label": label}})
        for field in ("first", "second"):
            assert (await client.answer(await reply.next(), accept(**{field: f"{field}-{label}"}))).status == 202
        return (await reply.end()).text

    return approve


@pytest.mark.parametrize(
    ("connect", "make_server"), [(as_modern_client, legacy_server), (as_legacy_client, modern_server)]
)
async def test_a_rolling_restart_behind_nginx_fails_nothing(rig, start_replica, start_nginx, connect, make_server):
    server = await make_server(rig)
    # By default each restart would tell of a legacy server's lost state, as test_rolling.py shows.
    start = partial(start_replica, server.url, **({"SESSION_STATE": "none"} if make_server is legacy_server else {}))
    replicas = [await asyncio.to_thread(start) for _ in range(3)]
    url = start_nginx([replica.port for replica in replicas])
    labels, results = itertools.count(), {}
    restarts = asyncio.create_task(restart_in_turn(replicas, results, lambda port: start(port=port)))

    async def work():
        approve = await connect(rig, url)
        # The load outlasts the restarts, however slow the machine, but not for ever.
        while (label := next(labels)) < CALLS or (not restarts.done() and label < 20 * CALLS):
            results[label] = await approve(label)

    try:
        await asyncio.gather(*(work() for _ in range(WORKERS)))
        assert await restarts == [0, 0, 0]
    finally:
        restarts.cancel()
    assert len(results) >= CALLS
    assert results == {label: f"first-{label} second-{label}" for label in results}
    firsts = [call.message["params"] for call in server.got("tools/call")]
    runs = Counter(params["arguments"]["label"] for params in firsts if "requestState" not in params)
    assert runs == dict.fromkeys(results, 1)
    assert len(server.got("tools/call")) + len(server.answers()) == 3 * len(results)


async def restart_in_turn(replicas, results, start):
    statuses = []
    for replica in replicas:
        target = len(results) + 50
        await until(lambda target=target: len(results) >= target)
        replica.send_signal(signal.SIGTERM)
        statuses.append(await asyncio.to_thread(replica.wait))
        await asyncio.to_thread(start, replica.port)
    return statuses


async def test_after_kill_9_another_replica_finishes_the_call_on_an_sdk_server(rig, start_replica, start_peer):
    peer = start_peer("legacy", "http", "--event-store")
    owner, other = start_replica(peer.url), start_replica(peer.url)
    asked = await rig.modern(url=owner.url).call("two_rounds", {"label": "x"})
    owner.kill()
    client = rig.modern(url=other.url)
    again = await client.retry(asked, {"first": accept(first="a")})
    assert (await client.retry(again, {"second": accept(second="b")})).text == "x: a, b"
    assert peer.runs() == {"x": 1}
    assert other.metric("mcp_gateway_takeovers_total", method="resume") == 1


async def test_a_frozen_owner_that_comes_back_delivers_no_second_answer(rig, start_replica, start_peer):
    peer = start_peer("legacy", "http", "--event-store")
    tap, answers = await tap_answers(rig, peer.port)
    owner, other = start_replica(tap), start_replica(tap)
    asked = await rig.modern(url=owner.url).call("ask", {"label": "x"})
    owner.send_signal(signal.SIGSTOP)
    try:
        # The relayed retry, with its answer, is now waiting for the frozen owner too.
        assert (await rig.modern(url=other.url).retry(asked, {"answer": accept(answer="a")})).text == "x: a"
    finally:
        owner.send_signal(signal.SIGCONT)
    back = rig.modern(url=owner.url)
    assert (await back.retry(asked, {"answer": accept(answer="b")})).error["data"]["reason"] == "spent"
    assert (await back.retry(asked, {"answer": accept(answer="a")})).text == "x: a"
    assert await asyncio.to_thread(owner.stop, 30) == 0
    assert (len(answers), peer.runs()) == (1, {"x": 1})


async def tap_answers(rig, port):
    """A TCP relay in front of the server, which notes each answer that passes."""
    answers = []

    async def copy(reader, writer):
        try:
            while data := await reader.read(65536):
                answers.extend([data] * data.count(b'"result":{"action"'))
                writer.write(data)
        except ConnectionError:
            pass
        finally:
            writer.close()

    async def relay(reader, writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, server_writer), copy(server_reader, writer))

    tap = await asyncio.start_server(relay, "127.0.0.1", 0)
    rig.stack.callback(tap.close)
    return f"http://127.0.0.1:{tap.sockets[0].getsockname()[1]}/mcp", answers


async def test_the_store_goes_down_and_comes_back_empty(rig, start_replica, start_redis):
    server = await legacy_server(rig)
    replicas = [start_replica(server.url, SESSION_STATE="none") for _ in range(2)]
    a, b = [rig.modern(url=replica.url) for replica in replicas]
    session = await rig.legacy(url=replicas[0].url)
    asked = await a.call("approve")
    start_replica.redis.kill()
    assert (await b.call("echo")).text == "echo"
    assert (await b.retry(asked, {"first": accept(first="a")})).error["data"]["reason"] == "store_down"
    again = await a.retry(asked, {"first": accept(first="a")})
    await until(lambda: not any(replica.metric("mcp_gateway_store_up") for replica in replicas))
    start_redis(port=start_replica.redis.port)
    await until(lambda: all(replica.metric("mcp_gateway_store_up") for replica in replicas))
    assert (await b.retry(again, {"second": accept(second="b")})).text == "a b"
    session.url = replicas[1].url
    assert (await session.call("echo")).text == "echo"


async def test_a_large_result_is_relayed_whole(rig, start_replica):
    server = await rig.server()

    @server.tool
    async def large(turn):
        await turn.ask("elicitation/create", form())
        return text("é" * 3_000_000)

    a, b = [rig.modern(url=start_replica(server.url, STORE__TIMEOUT="30").url) for _ in range(2)]
    assert (await b.retry(await a.call("large"), {"answer": accept(answer="y")})).text == "é" * 3_000_000
