"""Makes a client for one Redis or Valkey server, for a primary that Sentinel names, or for a cluster."""

import random
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from gateway.config.settings import StoreSettings
from gateway.config.values import ConfigError

_Address = tuple[str, int]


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
