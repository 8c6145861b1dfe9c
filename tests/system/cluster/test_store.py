"""Both stores under the same tests."""

import asyncio
import contextlib
import json
import subprocess

import pytest
from redis import Redis
from structlog.testing import capture_logs

from gateway.cluster.store.base import StoreDown
from gateway.cluster.store.records import open_record, seal_record
from gateway.cluster.store.redis_store import RedisStore
from gateway.config.settings import StoreSettings
from gateway.core.exchange.faults import Fault
from tests.behaviour.auth.certificates import Authority
from tests.support.deployments import KEY
from tests.support.memory_store import MemoryStore
from tests.support.processes import free_port
from tests.support.scripted_clients import until
from tests.support.tools import ROOT, require
from tests.system.cluster.store_contract import CHECKS, SEALER


@pytest.fixture(params=["memory", "redis"])
async def store(request):
    if request.param == "memory":
        yield MemoryStore()
        return
    store = RedisStore(StoreSettings(url=request.getfixturevalue("start_redis")().url, timeout=30))
    yield store
    await store.close()


@pytest.mark.parametrize("check", CHECKS)
async def test_what_every_store_must_do(store, check):
    await check(store)


async def test_redis_fails_at_once_while_down_and_recovers(start_redis):
    redis = start_redis()
    store = RedisStore(StoreSettings(url=redis.url, timeout=30))
    await store.put("k", b"1", 60)
    redis.kill()
    with pytest.raises(StoreDown):
        await store.get("k")
    start_redis(port=redis.port)
    assert not store.is_up
    await store.ping()
    assert await store.get("k") is None
    await store.close()


async def test_redis_recovers_at_once_from_connections_that_lead_nowhere(start_redis):
    redis, opened, lost = start_redis(), [], set()

    async def copy(reader, writer, connection):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(65536):
                if connection not in lost:
                    writer.write(data)

    async def relay(reader, writer):
        opened.append(writer)
        redis_reader, redis_writer = await asyncio.open_connection("127.0.0.1", redis.port)
        await asyncio.gather(copy(reader, redis_writer, writer), copy(redis_reader, writer, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        store = RedisStore(StoreSettings(url=f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", timeout=10))
        await asyncio.gather(*(store.pop("q", 0.05) for _ in range(8)))
        lost.update(opened)
        store._timeout = 0.05
        while store.is_up:
            with pytest.raises(StoreDown):
                await store.get("k")
        store._timeout = 10
        await store.ping()
        assert await asyncio.gather(*(store.get("k") for _ in range(8))) == [None] * 8
        await store.close()


async def test_tls_and_a_password(start_redis, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    subject = ["-subj", "/CN=store", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [require("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    await asyncio.to_thread(subprocess.run, [*command, *subject], check=True, capture_output=True)
    tls = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    start_redis("--port", 0, "--tls-port", port, *tls, "--requirepass", "p@ss/word", port=port)

    async def works(url=f"rediss://127.0.0.1:{port}", **settings):
        store = RedisStore(StoreSettings(url=url, timeout=30, **settings))
        try:
            await store.ping()
        except StoreDown:
            return False
        finally:
            await store.close()
        return True

    assert await works(ca_file=certificate, password="p@ss/word")
    assert await works(f"rediss://:p%40ss%2Fword@127.0.0.1:{port}", ca_file=certificate)
    assert not await works(ca_file=certificate, password="wrong")
    assert not await works(password="p@ss/word")


async def cause_of_failure(**settings):
    store = RedisStore(StoreSettings(timeout=30, **settings))
    with capture_logs() as logs, pytest.raises(StoreDown):
        await store.ping()
    await store.close()
    return logs[0]["error"]


def start_with_tls(start_redis, authority, certified, *options):
    files, port = authority.issue("store", certified), free_port()
    tls = ["--tls-cert-file", files["cert_file"], "--tls-key-file", files["key_file"], "--tls-auth-clients", "no"]
    return start_redis("--port", 0, "--tls-port", port, *tls, *options, port=port).port


@pytest.mark.parametrize("certified", ["localhost", "127.0.0.1", "another.example"])
async def test_a_tls_cluster_that_announces_addresses_needs_only_the_name_in_its_url(start_redis, tmp_path, certified):
    authority = Authority(tmp_path)
    cluster = ["--cluster-enabled", "yes", "--cluster-port", free_port(), "--cluster-announce-ip", "127.0.0.1"]
    tls = ["--tls-cluster", "yes", "--tls-ca-cert-file", authority.file]
    port = start_with_tls(start_redis, authority, certified, *cluster, *tls)
    with Redis("127.0.0.1", port, ssl=True, ssl_cert_reqs="none", protocol=2) as node:
        node.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        if certified != "another.example":
            await until(lambda: node.execute_command("CLUSTER INFO")["cluster_state"] == "ok")
    settings = {"url": f"rediss+cluster://localhost:{port}", "ca_file": authority.file}
    if certified == "another.example":
        assert "certificate is not valid for 'localhost'" in await cause_of_failure(**settings)
        return
    if certified == "127.0.0.1":
        settings["url"] = f"rediss+cluster://127.0.0.1:{port}"
    store = RedisStore(StoreSettings(timeout=30, **settings))
    await store.put("k", b"1", 60)
    store.is_up = False  # its next client starts from the announced address too
    await store.ping()
    assert await store.get("k") == b"1"
    await store.close()


@pytest.mark.parametrize("url", ["rediss://{}", "rediss+cluster://{}", "rediss+sentinel://{}/main"])
async def test_an_error_is_not_cut_before_its_cause(start_redis, tmp_path, url):
    port = start_with_tls(start_redis, Authority(tmp_path), "127.0.0.1")
    cause = await cause_of_failure(url=url.format(f"127.0.0.1:{port}"), password="hush", sentinel_password="hush")
    assert "unable to get local issuer certificate" in cause
    assert "hush" not in cause and "<redis" not in cause


async def test_a_wrong_password_or_sentinel_is_logged_with_the_setting_to_check(start_redis):
    port = start_redis("--requirepass", "right").port
    urls = {
        f"redis://:wrong@127.0.0.1:{port}": "store.password",
        f"redis+sentinel://127.0.0.1:{port}/m": "sentinel_pass",
    }
    for url, setting in urls.items():
        assert setting in await cause_of_failure(url=url)


@pytest.mark.parametrize("has_old_key", [True, False])
async def test_a_replica_warns_if_it_lacks_the_state_key_of_the_one_before(rig, replicas, has_old_key):
    server, new = await rig.server(), "B" * 42 + "A"
    await replicas.start(server, 1)
    with capture_logs() as logs:
        await replicas.start(server, 1, {"state_keys": f"{new},{KEY}" if has_old_key else new})
    assert ("state_keys_differ" in [line["event"] for line in logs]) is not has_old_key


def test_a_record_opens_only_under_its_own_key():
    raw = seal_record(SEALER, "call:a", {"owner": "x"})
    with pytest.raises(Fault, match="cannot be opened"):
        open_record(SEALER, "call:b", raw)


def test_records_of_version_1_still_open():
    stored = json.loads((ROOT / "tests" / "fixtures" / "store-records-v1.json").read_text())
    assert {key.partition(":")[0] for key in stored} == {"call", "outcome", "session", "inbox", "task"}
    for key, record in stored.items():
        assert open_record(SEALER, key, record["sealed"].encode()) == record["opened"]
