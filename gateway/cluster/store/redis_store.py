"""The store on Redis 6.2 or later, or on Valkey.

A command whose connection drops is sent again. Each write therefore leaves a short-lived receipt, so that it takes
effect once and its repeat gets the same reply.
"""

import asyncio
import contextlib
import hashlib
import math
import random
import re
import secrets
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import exceptions
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import SSLConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError
from redis.backoff import NoBackoff

from gateway.cluster.store.base import Primary, StoreDown
from gateway.config.settings import StoreSettings
from gateway.config.values import ConfigError
from gateway.core.background import cancel_and_wait, spawn
from gateway.core.log import log

_Address = tuple[str, int]

_MAX_CONNECTIONS = 32
_MAX_SENDS = 4
_MAX_REPORTED_CAUSES = 10
_FROZEN_SECONDS = 0.5
_PROMPT_MILLISECONDS = 50
_FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)

# KEYS are the key and the receipt. The last of ARGV is the receipt's time to live.
_ONCE = """
local reply = redis.call('GET', KEYS[2])
if reply then return tonumber(reply) end
reply = (function() %s end)()
redis.call('SET', KEYS[2], reply, 'PX', ARGV[#ARGV])
return reply
"""
_PUT = _ONCE % "return redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2], 'GET') and 1 or 0"
_SWAP = _ONCE % (
    "if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end "
    "redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) return 1"
)
_PUSH = _ONCE % "redis.call('RPUSH', KEYS[1], ARGV[1]) return redis.call('PEXPIRE', KEYS[1], ARGV[2])"
_RETRACT = _ONCE % "return redis.call('LREM', KEYS[1], 1, ARGV[1])"
_TAKE = _ONCE % (
    "if redis.sha1hex(redis.call('LINDEX', KEYS[1], 0) or '') ~= ARGV[1] then return 0 end "
    "redis.call('LPOP', KEYS[1]) return 1"
)
# As a script with a key, it goes to the primary that holds the key. It is empty where INFO is forbidden.
_INFO = "local info = redis.pcall('INFO') return type(info) == 'string' and info or ''"
_PROBE = f"""
redis.call('SET', KEYS[1], 1, 'PX', 1000) redis.call('GET', KEYS[1]) redis.call('GETEX', KEYS[1], 'PX', 1000)
redis.call('DEL', KEYS[1]) redis.call('RPUSH', KEYS[1], 1, 2, 3) redis.call('PEXPIRE', KEYS[1], 1000)
redis.call('LINDEX', KEYS[1], 0) redis.call('LPOP', KEYS[1]) redis.call('LREM', KEYS[1], 1, 2)
{_INFO}
"""
_NOT_ALLOWED = re.compile(r"unknown (redis )?command|permission|can't run this command|not allowed", re.IGNORECASE)

# Redis 6.2 wraps this in a script's error, so only the words tell.
_FULL = "used memory > 'maxmemory'"


def _connection_to_nodes_of(names: list[str]) -> type[SSLConnection]:
    """A cluster may announce its nodes by IP address, while their certificate has only the name in `store.url`."""

    class NodeConnection(SSLConnection):
        def _connection_arguments(self) -> Mapping[str, Any]:
            return {**super()._connection_arguments(), "server_hostname": self._certified_name}

        async def _connect(self) -> None:
            untried = list(dict.fromkeys([self.host, *names]))
            while True:
                self._certified_name = untried.pop(0)
                try:
                    await super()._connect()  # type: ignore[no-untyped-call]
                    return
                except ssl.SSLCertVerificationError:
                    if not untried:
                        raise

    return NodeConnection


class RedisClient:
    """It connects at its first command. `previous` is a client that it replaces, which may know more of a cluster."""

    def __init__(self, settings: StoreSettings, previous: "RedisClient | None" = None) -> None:
        assert settings.url is not None
        scheme = settings.url.partition("://")[0]
        self.mode = scheme.partition("+")[2] or "single"
        self._sentinels: list[Redis] = []
        self._first_primary: _Address | None = None
        self._nodes: set[_Address] = set()
        is_tls = scheme.startswith("rediss")
        # The store repeats commands itself, and times them.
        options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": None, "protocol": 2}
        if settings.password:
            options["password"] = settings.password
        if settings.ca_file is not None:
            if not is_tls or not settings.ca_file.is_file():
                raise ConfigError(f"store.ca_file needs a rediss:// URL and a file that exists: {settings.ca_file}")
            options["ssl_ca_certs"] = str(settings.ca_file)
        self.redis: Redis | RedisCluster
        try:
            if self.mode == "single":
                self.redis = Redis.from_url(settings.url, **options)
                return
            addresses, path, login = _parse(settings.url, 26379 if self.mode == "sentinel" else 6379)
        except ValueError:
            raise ConfigError("store.url is not a valid Redis URL") from None
        options |= login | ({"ssl": True} if is_tls else {})
        if self.mode == "sentinel":
            self.redis = self._through_sentinels(settings, addresses, path, options)
        elif path not in ([], ["0"]):
            raise ConfigError("store.url: a cluster has only database 0")
        else:
            self._nodes = {*addresses, *(previous._known_nodes() if previous else ())}
            # In a new order each time, because a frozen node holds up those after it.
            nodes = [ClusterNode(*node) for node in random.sample(sorted(self._nodes), len(self._nodes))]
            self.redis = RedisCluster(startup_nodes=nodes, **options)
            if is_tls:  # the client takes no connection class as an argument
                connection_class = _connection_to_nodes_of([host for host, _ in addresses])
                self.redis.get_connection_kwargs()["connection_class"] = connection_class
                for node in self.redis.nodes_manager.startup_nodes.values():
                    node.connection_class = connection_class

    def _through_sentinels(
        self, settings: StoreSettings, addresses: list[_Address], path: list[str], options: dict[str, Any]
    ) -> Redis:
        name, database = [*path, "0"][:2] if len(path) in (1, 2) else ("", "")
        if not database.isdecimal():
            raise ConfigError("store.url must end with the name that Sentinel has for the primary: /NAME or /NAME/DB")
        own = options | {"username": None, "password": settings.sentinel_password}
        own["socket_timeout"] = own["socket_connect_timeout"] = settings.timeout / (len(addresses) + 1)
        sentinel = Sentinel(addresses, sentinel_kwargs=own, **options)
        self._sentinels = sentinel.sentinels
        primary: Redis = sentinel.master_for(name, db=int(database))
        return primary

    async def has_new_primary(self) -> bool:
        """Whether Sentinel now names another primary than the one that this client began with."""
        assert isinstance(self.redis, Redis)
        pool: Any = self.redis.connection_pool
        self._first_primary = self._first_primary or pool.master_address
        named = await pool.sentinel_manager.discover_master(pool.service_name)
        return self._first_primary not in (None, named)

    def _known_nodes(self) -> set[_Address]:
        assert isinstance(self.redis, RedisCluster)
        return {(node.host, int(node.port)) for node in self.redis.get_nodes()} or self._nodes

    async def close(self) -> None:
        for client in (self.redis, *self._sentinels):
            await client.aclose()


def _parse(url: str, default_port: int) -> tuple[list[_Address], list[str], dict[str, str]]:
    """Splits `SCHEME://USER:PASSWORD@HOST:PORT,HOST:PORT/PATH` into addresses, path and credentials."""
    authority, _, path = url.partition("://")[2].partition("/")
    login, _, hosts = authority.rpartition("@")
    parts = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    if "?" in url or not all(part.hostname for part in parts):
        raise ValueError
    username, _, password = login.partition(":")
    return (
        [(part.hostname or "", part.port or default_port) for part in parts],
        [unquote(step) for step in path.split("/") if step],
        {name: unquote(value) for name, value in (("username", username), ("password", password)) if value},
    )


def _milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))


def _fields(info: bytes) -> dict[str, str]:
    return {name: value for name, _, value in (line.partition(":") for line in info.decode().splitlines())}


def _cause_of(error: Exception) -> str:
    text = str(error).partition(", with args")[0]  # Redis goes on to quote the command's arguments
    if _FULL in text:
        return "The store is full. Raise its maxmemory, or wait for its entries to expire."
    if isinstance(error, MasterNotFoundError):
        return (
            "No Sentinel names a primary. Check the addresses and the name in store.url, and store.sentinel_password. "
            + re.sub(r"<redis\..*?>\)> - ", "", text)  # its text lists the client's objects
        )
    cause = f"{type(error).__name__}: {text or 'store.timeout passed'}"
    is_about_password = isinstance(error, exceptions.AuthenticationError)
    return f"{cause} Check store.password, or the password in store.url." if is_about_password else cause


class RedisStore:
    def __init__(self, settings: StoreSettings) -> None:
        self.is_up = True
        self._settings = settings
        self._client = RedisClient(settings)
        self._connections = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._prefix = settings.prefix + ":"
        self._timeout = settings.timeout
        # In a cluster only one shard may be down, so `ping` asks the one that failed.
        self._failed_key = "probe"
        # The causes that the log has had during this outage.
        self._reported: set[str] = set()
        self._has_warned = False
        self._following = spawn(self._follow_sentinel()) if self._client.mode == "sentinel" else None

    async def _follow_sentinel(self) -> None:
        """A primary that was replaced while it runs takes writes for some seconds more, and then loses them."""
        while True:
            await asyncio.sleep(self._settings.lease / 6)
            with contextlib.suppress(*_FAILURES):  # the store works without its Sentinels
                if await (client := self._client).has_new_primary() and client is self._client:
                    self._go_down(self._failed_key, "Sentinel names another primary")

    def _beside(self, key: str) -> str:
        """A new key in the same slot of a cluster. Braces choose the slot, and a prefix may have its own."""
        name = self._prefix + key
        return f"{name if '{' in self._prefix else '{' + name + '}'}:receipt:{secrets.token_urlsafe(12)}"

    async def _send(self, *words: str | bytes | float) -> Any:
        send = partial(self._client.redis.execute_command, *words)
        async with self._connections:
            for _ in range(_MAX_SENDS - 1):
                with contextlib.suppress(exceptions.ConnectionError, ConnectionError):
                    return await send()
            return await send()

    async def _run(self, key: str, operation: Callable[[], Awaitable[Any]], wait: float = 0) -> Any:
        client, deadline = self._client, time.monotonic() + self._timeout + wait
        try:
            async with asyncio.timeout(self._timeout + wait):
                return await operation()
        except _FAILURES as error:
            # Otherwise it was this process that stood still, or the client has been replaced since.
            if time.monotonic() <= deadline + _FROZEN_SECONDS and client is self._client:
                self._go_down(key, _cause_of(error))
            raise StoreDown from None

    def _go_down(self, key: str, cause: str) -> None:
        """The cause may change during an outage, as when the store comes back and is full."""
        if cause not in self._reported and len(self._reported) < _MAX_REPORTED_CAUSES:
            self._reported.add(cause)
            log.warning("store_down", error=cause)
        if self.is_up:
            self.is_up, self._failed_key = False, key

    async def _command(self, key: str, *words: str | bytes | float, wait: float = 0) -> Any:
        if not self.is_up:
            raise StoreDown
        return await self._run(key, partial(self._send, *words), wait)

    async def _once(self, script: str, key: str, *arguments: str | bytes | int) -> bool:
        keys, receipt_ttl = (self._prefix + key, self._beside(key)), _milliseconds(2 * self._timeout)
        return bool(await self._command(key, "EVAL", script, 2, *keys, *arguments, receipt_ttl))

    async def check(self) -> None:
        if (problem := await self._run(self._failed_key, self._find_problem)) is not None:
            raise ConfigError(problem)

    async def _find_problem(self) -> str | None:
        key = self._beside(self._failed_key)
        try:
            info = _fields(await self._send("EVAL", _PROBE, 1, key))
            await self._send("BLMOVE", key, key, "LEFT", "LEFT", 0.01)
        except exceptions.MovedError:
            info = {"cluster_enabled": "1"}
        except exceptions.ResponseError as error:
            cause = str(error).partition(", with args")[0]
            if _FULL in cause or _NOT_ALLOWED.search(cause) is None:
                raise
            return (
                f"the store must be Redis 6.2 or later, or Valkey, and allow EVAL and BLMOVE: {cause}. "
                "If that address is a Sentinel's, write redis+sentinel://HOST:PORT/NAME."
            )
        if info.get("cluster_enabled") == "1" and self._client.mode != "cluster":
            return "the store is in cluster mode, so store.url must start with redis+cluster:// or rediss+cluster://"
        if not info and self._client.mode in ("sentinel", "cluster"):
            return "the store must allow INFO, which is how the gateway notices a failover"
        if not info and not self._has_warned:  # a single server may never fail over
            self._has_warned = True
            risk = "the store forbids INFO, so a failover would go unnoticed and could run a tool twice. Allow it."
            log.warning("store_at_risk", error=risk)
        policy = info.get("maxmemory_policy", "noeviction")
        if info.get("maxmemory", "0") != "0" and policy != "noeviction" and not self._settings.allow_eviction:
            return (
                f"the store drops keys when it is full (maxmemory-policy {policy}), which can lose an approval, or "
                "let one count twice. Set its maxmemory-policy to noeviction, "
                "or accept the risk with store.allow_eviction."
            )
        return None

    async def ping(self) -> None:
        if not self.is_up:  # its connections may lead nowhere now, or to a server that is no longer the primary
            previous, self._client = self._client, RedisClient(self._settings, self._client)
            spawn(previous.close())
        try:
            await self.check()
        except ConfigError as problem:
            if str(problem) not in self._reported:
                log.error("store_unfit", error=str(problem))
            self.is_up = False
            self._reported.add(str(problem))
            raise StoreDown from None
        if not self.is_up:
            log.info("store_up")
        self.is_up, self._reported = True, set()

    async def primary(self, key: str) -> Primary:
        info = _fields(await self._command(key, "EVAL", _INFO, 1, self._prefix + key))
        online = (re.search(r"state=online,offset=(\d+)", value) for value in info.values())
        return Primary(
            process=info.get("run_id", ""),
            history=info.get("master_replid", ""),
            uptime=int(info.get("uptime_in_seconds", 0)),
            offset=int(info.get("master_repl_offset", 0)),
            copies=[int(found[1]) for found in online if found],
            fullness=int(info.get("used_memory", 0)) / (int(info.get("maxmemory", 0)) or math.inf),
        )

    async def prompt_copies(self, key: str, copies: int) -> None:
        """WAIT prompts them, but only after a write on its own connection, which a cluster's client cannot promise."""
        if self._client.mode != "cluster":
            commands = self._client.redis.pipeline(transaction=False)
            commands.execute_command("SET", self._beside(key), 1, "PX", 1)
            commands.execute_command("WAIT", copies, _PROMPT_MILLISECONDS)
            await self._run(key, partial(commands.execute, raise_on_error=False))  # a store may forbid WAIT

    async def get(self, key: str, extend: float | None = None) -> bytes | None:
        name = self._prefix + key
        words = ("GET", name) if extend is None else ("GETEX", name, "PX", _milliseconds(extend))
        value: bytes | None = await self._command(key, *words)
        return value

    async def put(self, key: str, value: bytes, ttl: float) -> bool:
        return await self._once(_PUT, key, value, _milliseconds(ttl))

    async def swap(self, key: str, expected: bytes | None, value: bytes, ttl: float) -> bool:
        return await self._once(_SWAP, key, expected or b"", value, _milliseconds(ttl))

    async def delete(self, key: str) -> None:
        await self._command(key, "DEL", self._prefix + key)

    async def push(self, queue: str, item: bytes, ttl: float) -> None:
        await self._once(_PUSH, queue, item, _milliseconds(ttl))

    async def pop(self, queue: str, wait: float) -> bytes | None:
        """It looks first and removes afterwards, so that an item whose reply is lost is still in the queue."""
        name = self._prefix + queue
        while (item := await self._command(queue, "BLMOVE", name, name, "LEFT", "LEFT", wait, wait=wait)) is not None:
            if await self._once(_TAKE, queue, hashlib.sha1(item, usedforsecurity=False).hexdigest()):
                return bytes(item)
        return None

    async def retract(self, queue: str, item: bytes) -> bool:
        return await self._once(_RETRACT, queue, item)

    async def close(self) -> None:
        await cancel_and_wait(self._following)
        await self._client.close()
