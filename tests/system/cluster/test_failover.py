"""Real stores that fail over, drop connections, or lack what replicas need."""

import asyncio
import contextlib

import pytest
from structlog.testing import capture_logs

from gateway.cluster.store.base import StoreDown
from gateway.cluster.store.redis_store import RedisStore
from gateway.config.settings import StoreSettings
from gateway.config.values import ConfigError
from tests.behaviour.bridging.helpers import stocked
from tests.behaviour.conversations.helpers import where
from tests.support.deployments import KEY, at
from tests.support.processes import free_port
from tests.support.scripted_clients import accept, until
from tests.system.cluster import store_contract
from tests.system.cluster.servers import legacy_server, resumable_server
from tests.system.cluster.stores import Sharded, UnderSentinel, ask, make_lag, primary_and_copy, wait_for_copy

FIRST, SECOND = {"first": accept(first="a")}, {"second": accept(second="b")}


async def serve(rig, server, **store):
    return await rig.serve(server, {"state_keys": KEY} | {f"store.{name}": value for name, value in store.items()})


async def until_up(store):
    async with asyncio.timeout(40):
        while True:
            with contextlib.suppress(StoreDown):
                await store.ping()
                for key in "abcd":  # in a cluster, these reach both shards
                    await store.put(key, b"", 1)
                return
            await asyncio.sleep(0.05)


async def retry_until_served(client, asked, answers):
    async with asyncio.timeout(40):
        while True:
            if (reply := await client.retry(asked, answers)).status != 503:
                return reply
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("kind", [UnderSentinel, Sharded])
async def test_the_stores_tests_and_a_parked_call_pass_through_a_failover(
    rig, kind, start_redis, start_process, tmp_path
):
    servers = await asyncio.to_thread(kind, start_redis, start_process, tmp_path)
    store = RedisStore(StoreSettings(**servers.settings))
    rig.stack.push_async_callback(store.close)
    await store.check()
    if kind is Sharded:
        for primary, _ in servers.shards:
            with pytest.raises(ConfigError, match="cluster mode"):
                await serve(rig, await legacy_server(rig), url=primary.url)
    await store_contract.check_all(store)
    server = await resumable_server(rig)
    a, b = [rig.modern(url=(await serve(rig, server, **servers.settings)).url) for _ in range(2)]
    again = await b.retry(await a.call("approve"), FIRST)
    await store.put("kept", b"1", 60)

    await asyncio.to_thread(servers.fail_over)
    await until_up(store)
    assert await store.get("kept") == b"1"
    await store_contract.check_all(store)
    assert (await retry_until_served(b, again, SECOND)).text == "a b"
    assert (server.runs["approve"], len(server.answers())) == (1, 2)


async def test_a_primary_that_sentinel_has_replaced_is_left_though_it_still_takes_writes(
    rig, start_redis, start_process, tmp_path
):
    servers = await asyncio.to_thread(UnderSentinel, start_redis, start_process, tmp_path)
    store = RedisStore(StoreSettings(**servers.settings, lease=1))
    rig.stack.push_async_callback(store.close)
    await store.check()
    await asyncio.to_thread(servers.hand_over)
    await until(lambda: not store.is_up)  # with no command of its own that could have failed
    await until_up(store)
    assert (await store.primary("any")).process == ask(servers.copy, "INFO")["run_id"]


@pytest.fixture
async def parked(rig, start_redis):
    """A call that could be taken over, on a store with a copy. Its owner then seems dead to the others."""
    primary, copy = await asyncio.to_thread(primary_and_copy, start_redis)
    server = await resumable_server(rig)
    owner = await serve(rig, server, url=primary.url, lease=1)
    asked = await rig.modern(url=owner.url).call("approve")
    await owner.cluster.membership.leave()
    await asyncio.to_thread(wait_for_copy, primary)
    return server, owner, asked, primary, copy


async def test_a_takeover_goes_ahead_once_the_copy_has_it(rig, parked):
    server, _, asked, primary, _ = parked
    client = rig.modern(url=(await serve(rig, server, url=primary.url, lease=1)).url)
    assert (await client.retry(await client.retry(asked, FIRST), SECOND)).text == "a b"


async def test_a_round_that_a_lost_write_shows_as_open_is_not_answered_again(rig, parked):
    server, owner, asked, _, copy = parked
    ask(copy, "REPLICAOF", "NO", "ONE")
    await rig.modern(url=owner.url).retry(asked, FIRST)  # the copy never hears that the round is spent
    other = await serve(rig, server, url=copy.url, lease=1)
    refused = await rig.modern(url=other.url).retry(asked, {"first": accept(first="other")})
    assert (refused.error["data"]["reason"], len(server.answers())) == ("outcome_unknown", 1)
    assert "failed over" in refused.error["message"]


async def test_no_takeover_goes_ahead_on_a_primary_whose_copy_has_replaced_it(rig, parked):
    server, _, asked, primary, copy = parked
    ask(copy, "REPLICAOF", "NO", "ONE")
    other = await serve(rig, server, url=primary.url, lease=1)
    refused = await rig.modern(url=other.url).retry(asked, FIRST)
    assert (refused.error["data"]["reason"], server.answers()) == ("store_down", [])


async def test_an_owner_does_not_trust_a_store_that_came_back_from_a_snapshot(rig, start_redis):
    redis, server = start_redis(), await resumable_server(rig)
    owner = await serve(rig, server, url=redis.url, lease=1)
    asked = await rig.modern().call("approve")
    ask(redis, "SAVE")
    redis.kill()
    start_redis(port=redis.port)
    refused = await retry_until_served(rig.modern(), asked, FIRST)
    assert "outcome is" in refused.error["message"]
    await owner.close()
    assert server.answers() == server.got("notifications/cancelled") == []


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_no_state_is_built_up_on_a_replica_that_a_failover_could_forget(rig, start_redis, monkeypatch, era):
    monkeypatch.setattr("gateway.cluster.store.failover._CONFIRM_SECONDS", 0.2)
    primary, copy = await asyncio.to_thread(primary_and_copy, start_redis)
    server, settings = await stocked(rig), {"state_keys": KEY, "store.url": primary.url, "sessions.state": "kept"}
    first, second = [await rig.serve(server, settings) for _ in range(2)]
    client = at(rig.modern() if era == "modern" else await rig.legacy(url=first.url), second)
    await first.cluster.membership.leave()
    make_lag(copy)
    for _ in range(2):  # the second finds itself the owner already
        assert (await client.call("where")).error["data"]["reason"] == "store_down"
    assert server.runs["where"] == 0
    monkeypatch.undo()
    ask(copy, "CLIENT", "UNPAUSE")
    if era == "legacy":
        assert (await client.call("where")).error["data"]["reason"] == "state_lost"
    assert await where(client)


class Dropper:
    """A TCP relay to the store. It drops a connection in place of the next reply to a command with certain bytes."""

    def __init__(self, port):
        self.port, self.doomed, self.dropped = port, None, 0

    async def start(self, rig):
        proxy = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        rig.stack.callback(proxy.close)
        return f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"

    async def _relay(self, reader, writer):
        store_reader, store_writer = await asyncio.open_connection("127.0.0.1", self.port)
        sent = bytearray()

        async def up():
            with contextlib.suppress(ConnectionError), contextlib.closing(store_writer):
                while data := await reader.read(65536):
                    sent.extend(data)
                    store_writer.write(data)

        async def down():
            with contextlib.suppress(ConnectionError), contextlib.closing(writer):
                while data := await store_reader.read(65536):
                    if self.doomed is not None and self.doomed in sent:
                        self.doomed, self.dropped = None, self.dropped + 1
                        return
                    sent.clear()
                    writer.write(data)

        await asyncio.gather(up(), down())


async def test_a_write_whose_reply_is_lost_takes_effect_once_and_tells_the_truth(rig, start_redis):
    dropper = Dropper(start_redis().port)
    store = RedisStore(StoreSettings(url=await dropper.start(rig), timeout=30))
    rig.stack.push_async_callback(store.close)

    async def lossy(operation, words=b"EVAL"):
        dropper.doomed = words
        return await operation

    assert await lossy(store.put("k", b"1", 60)) is False
    assert await lossy(store.swap("k", b"1", b"2", 60)) is True
    for item in (b"1", b"2", b"3", b"4"):
        await lossy(store.push("q", item, 60))
    assert await lossy(store.retract("q", b"2")) is True
    assert [await lossy(store.pop("q", 1), words) for words in (b"BLMOVE", b"EVAL")] == [b"1", b"3"]
    assert [await store.pop("q", 0.01) for _ in range(2)] == [b"4", None]
    assert (dropper.dropped, store.is_up) == (9, True)


async def test_dropped_connections_to_a_healthy_store_fail_no_relayed_call(rig, start_redis):
    redis, server = start_redis(), await legacy_server(rig)
    server.fields = ["first"]
    a, b = [await serve(rig, server, url=redis.url, timeout=30, lease=30) for _ in range(2)]
    client = await rig.legacy(url=a.url)
    client.url = b.url
    replies = [await client.open("tools/call", {"name": "approve"}) for _ in range(30)]
    for reply in replies:
        question = await reply.next()
        assert ask(redis, "CLIENT", "KILL", "TYPE", "normal") > 0
        assert (await client.answer(question, FIRST["first"])).status == 202
    assert [(await reply.end()).text for reply in replies] == ["a"] * 30


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--rename-command", "EVAL", ""], "allow EVAL"),
        (["--user", "default", "on", "nopass", "~*", "+@all", "-@scripting"], "allow EVAL"),
        (["--maxmemory", "50mb", "--maxmemory-policy", "volatile-ttl"], "volatile-ttl.*store.allow_eviction"),
    ],
)
async def test_a_store_that_lacks_something_stops_the_start(rig, start_redis, options, problem):
    with pytest.raises(ConfigError, match=problem):
        await serve(rig, await legacy_server(rig), url=start_redis(*options).url)


@pytest.mark.parametrize(
    ("options", "allow_eviction", "risks"),
    [
        (["--user", "default", "on", "nopass", "~*", "+@all", "-info"], False, ["forbids INFO"]),
        (["--maxmemory", "50mb", "--maxmemory-policy", "volatile-ttl"], True, []),
    ],
)
async def test_a_risky_store_still_serves_with_one_warning(rig, start_redis, options, allow_eviction, risks):
    redis, server = start_redis(*options), await legacy_server(rig)
    server.fields = ["first"]
    with capture_logs() as logs:
        a = await serve(rig, server, url=redis.url, allow_eviction=allow_eviction)
        await a.cluster.records.store.ping()
    warnings = [line["error"] for line in logs if line["event"] == "store_at_risk"]
    assert all(risk in warning for risk, warning in zip(risks, warnings, strict=True))
    b = await serve(rig, server, url=redis.url, allow_eviction=allow_eviction)
    asked = await rig.modern(url=a.url).call("approve")
    assert (await rig.modern(url=b.url).retry(asked, FIRST)).text == "a"


@pytest.mark.parametrize("was_down", [False, True])
async def test_a_full_store_is_named_as_such_and_joined_once_it_has_room(rig, start_redis, was_down):
    port, server = free_port(), await legacy_server(rig)
    with capture_logs() as logs:
        redis = None if was_down else start_redis("--maxmemory", 1, port=port)
        gateway = await serve(rig, server, url=f"redis://127.0.0.1:{port}", lease=1)
        redis = redis or start_redis("--maxmemory", 1, port=port)
        await until(lambda: any("The store is full" in line.get("error", "") for line in logs))
    assert not gateway.cluster.has_joined and "6.2" not in str(logs)
    ask(redis, "CONFIG", "SET", "maxmemory", 0)
    await until(lambda: gateway.cluster.has_joined)


async def test_a_store_that_loses_something_later_is_shown_as_down_until_it_has_it_again(rig, start_redis):
    redis = start_redis()
    gateway = await serve(rig, await legacy_server(rig), url=redis.url, lease=1)
    ask(redis, "ACL", "SETUSER", "default", "-@scripting")
    await until(lambda: rig.metric("mcp_gateway_store_up") == 0)
    with pytest.raises(StoreDown):
        await gateway.cluster.records.store.ping()
    ask(redis, "ACL", "SETUSER", "default", "+@scripting")
    await until(lambda: rig.metric("mcp_gateway_store_up") == 1)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("redis+sentinel://127.0.0.1:1", "name that Sentinel has"),
        ("redis+sentinel://127.0.0.1:1/main/x", "name that Sentinel has"),
        ("redis+cluster://127.0.0.1:1/2", "only database 0"),
        ("redis+cluster://:secret@127.0.0.1:x", "not a valid Redis URL"),
        ("redis+cluster://127.0.0.1:1,", "not a valid Redis URL"),
    ],
)
def test_a_wrong_url_is_explained(url, problem):
    with pytest.raises(ConfigError, match=problem):
        RedisStore(StoreSettings(url=url))
