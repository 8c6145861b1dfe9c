"""Three replicas and a store under Sentinel, as real processes, and the faults that befall them."""

import asyncio
import contextlib
import itertools
import json
import random
import signal
from urllib.parse import urlsplit

import redis

from benchmarks.soak.replicated.clients import CONVERSATION_HEADER
from benchmarks.soak.replicated.mix import RULES
from benchmarks.soak.replicated.trace import trace
from tests.behaviour.auth.certificates import Authority
from tests.support.deployments import KEY
from tests.support.gateways import Gateway
from tests.support.holding_relay import HoldingRelay
from tests.support.processes import Process, free_port, wait_until
from tests.system.cluster.stores import UnderSentinel, ask, make_lag, wait_for_copy

REPLICAS = 3
LEASE_SECONDS = 2
# Within the lease, beyond it, and beyond the two leases for which an answer is held.
_STALL_SECONDS = (1, 3, 5)
_MOST_LOST_SECONDS = 0.5
_AFTER_RESET_SECONDS = 0.3
_SETTINGS = {
    "state_keys": KEY,
    "review": {"access": "link"},
    "timeouts": {"park": 20, "repeat": 20, "hold": 2, "task_ttl": 60},
}


class FailingStore:
    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder
        servers = UnderSentinel(self._start_redis, self._start, folder)
        self.sentinel_port, self.ports = servers.sentinel_port, (servers.primary.port, servers.copy.port)
        self._nodes = {node.port: node for node in (servers.primary, servers.copy)}
        port, password = servers.sentinel_port, servers.settings["sentinel_password"]
        self._sentinel = stack.enter_context(redis.Redis("127.0.0.1", port, password=password, protocol=2))
        self.settings = servers.settings | {"url": f"redis+sentinel://127.0.0.1:{port}/main"}

    def _start(self, command, port):
        process = self._stack.enter_context(Process(command, self._folder / f"store-{port}.log"))
        process.wait_listening(port)
        process.port = port
        return process

    def _start_redis(self, *options, port=None):
        port = port or free_port()
        listen = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", self._folder]
        copying = ["--repl-diskless-sync-delay", 0, "--repl-diskless-load", "swapdb"]
        return self._start(["redis-server", *listen, *copying, *options], port)

    def _primary_port(self):
        return int(self._sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1])

    def hold_back_copy(self):
        """Returns the primary, whose writes from now on will be lost."""
        wait_until(lambda: ask(self._nodes[self._primary_port()], "INFO").get("slave0"), "the store's copy")
        wait_for_copy(primary := self._nodes[self._primary_port()])
        make_lag(self._copy_of(primary))
        return primary

    def _copy_of(self, primary):
        return next(node for node in self._nodes.values() if node is not primary)

    def kill(self, primary):
        primary.kill()
        ask(copy := self._copy_of(primary), "CLIENT", "KILL", "TYPE", "master")  # with all that it has not applied
        ask(copy, "CLIENT", "UNPAUSE")

    def replace(self, primary):
        """Waits for Sentinel to promote the copy, and gives that one a copy of its own."""
        wait_until(lambda: self._primary_port() != primary.port, "Sentinel to fail over")
        self._nodes[primary.port] = self._start_redis(
            "--replicaof", "127.0.0.1", self._primary_port(), port=primary.port
        )


class Network:
    """The links from the distant replica to the store and to the servers. Relaying all replicas would be slower."""

    async def start(self, stack, store, servers):
        self._nodes = [await HoldingRelay(port).start(stack) for port in store.ports]
        sentinel = await HoldingRelay(store.sentinel_port, self._name_relays).start(stack)
        self.to_store, self.store_url = [sentinel, *self._nodes], f"redis+sentinel://127.0.0.1:{sentinel.port}/main"
        self.to_servers = {url: await HoldingRelay(urlsplit(url).port).start(stack) for url in servers.values()}
        return self

    def _name_relays(self, reply):
        """Sentinel gives the primary's own port, which would lead the replica around its relay."""
        for relay in self._nodes:
            own, relayed = (b"$%d\r\n%d\r\n" % (len(str(port)), port) for port in (relay.target, relay.port))
            reply = reply.replace(own, relayed)
        return reply

    def applied_to(self, settings):
        """The servers' relays are given as proxies, so that all replicas know a server by the same URL."""
        routes = {}
        for name, route in settings["routes"].items():
            proxy = f"http://127.0.0.1:{self.to_servers[route['upstream']].port}"
            routes[name] = route | {"upstream": {"url": route["upstream"], "proxy": proxy}}
        return settings | {"routes": routes, "store": settings["store"] | {"url": self.store_url}}


class Fleet:
    """Its constructor blocks until all listen."""

    def __init__(self, stack, folder, servers, store, network, ledger, seed):
        self._stack, self._folder, self._ledger, self._rng = stack, folder, ledger, random.Random(seed)
        self._store, self._failing_over = store, asyncio.Lock()
        self._network, self._partitioned = network, asyncio.Lock()
        authority, self._numbers = Authority(folder), itertools.count(1)
        self.trust = authority.trust()
        self._freezes, self._store_cuts, self._server_cuts = (
            itertools.cycle(self._rng.sample(_STALL_SECONDS, 3)) for _ in range(3)
        )
        self._resets = itertools.cycle([True, False])
        routes = {
            "modern": {"upstream": servers["modern"]},
            "legacy": {"upstream": servers["legacy"]},
            "kept": {"upstream": servers["legacy"], "sessions": {"state": "kept"}},
            "handles": {"upstream": servers["legacy"], "sessions": {"state": "handles"}},
        }
        routes["kept"]["sessions"]["conversation_header"] = CONVERSATION_HEADER
        (folder / "rules.yaml").write_text(json.dumps({"version": 1, "rules": RULES}))
        settings = _SETTINGS | {"routes": routes, "rules": folder / "rules.yaml"}
        settings["http"] = {"tls": authority.issue("gateway")}
        settings["store"] = self._store.settings | {"lease": LEASE_SECONDS, "timeout": LEASE_SECONDS / 2}
        (folder / "gateway.yaml").write_text(json.dumps(settings, default=str))
        (folder / "distant.yaml").write_text(json.dumps(network.applied_to(settings), default=str))
        self._sound = [self._start_replica(is_distant=number == 0) for number in range(REPLICAS)]
        for replica in self._sound:
            replica.wait_listening(replica.port)
        self.ports = [replica.port for replica in self._sound]
        # One replica is always left alone.
        self._victims = asyncio.Semaphore(REPLICAS - 1)

    def _start_replica(self, is_distant):
        config = self._folder / ("distant.yaml" if is_distant else "gateway.yaml")
        log = self._folder / f"replica-{next(self._numbers)}.log"
        self._stack.callback((replica := Gateway(["--config", config], log)).kill)
        replica.is_distant = is_distant
        return replica

    def _take_victim(self):
        return self._sound.pop(self._rng.randrange(len(self._sound)))

    async def kill(self, struck):
        async with self._victims:
            victim = self._take_victim()
            self.ports.remove(victim.port)
            victim.send_signal(signal.SIGKILL)
            self._ledger.killed()
            trace.debug("fault: killed %d", victim.port)
            struck()
            successor = self._start_replica(victim.is_distant)
            await asyncio.to_thread(successor.wait_listening, successor.port)
            self.ports.append(successor.port)
            self._sound.append(successor)

    async def freeze(self, struck):
        async with self._victims:
            (victim := self._take_victim()).send_signal(signal.SIGSTOP)
            trace.debug("fault: froze %d", victim.port)
            struck()
            with self._ledger.stall():
                await asyncio.sleep(next(self._freezes))
            victim.send_signal(signal.SIGCONT)
            trace.debug("fault: thawed %d", victim.port)
            self._sound.append(victim)

    async def cut_from_store(self, struck):
        async with self._partition(self._network.to_store, "store", struck):
            await asyncio.sleep(next(self._store_cuts))

    async def cut_from_servers(self, struck):
        relays = self._network.to_servers.values()
        async with self._partition(relays, "servers", struck):
            with self._ledger.stall():
                await asyncio.sleep(next(self._server_cuts))
                if next(self._resets):  # the replica cannot know whether its requests will arrive, and they do
                    for relay in relays:
                        relay.reset_senders()
                    self._ledger.reset()
                    await asyncio.sleep(_AFTER_RESET_SECONDS)

    @contextlib.asynccontextmanager
    async def _partition(self, relays, name, struck):
        async with self._partitioned, self._victims:
            for relay in relays:
                relay.cut()
            trace.debug("fault: cut the distant replica from the %s", name)
            struck()
            yield
            held = sum(len(relay.held_bytes) for relay in relays)
            self._ledger.events[f"Bytes that reached the {name} after a healing"] += held
            for relay in relays:
                relay.heal()
            trace.debug("fault: healed the link to the %s", name)

    async def fail_over(self, struck):
        async with self._failing_over:
            primary = await asyncio.to_thread(self._store.hold_back_copy)
            trace.debug("fault: held back the store's copy")
            await asyncio.sleep(self._rng.uniform(0, _MOST_LOST_SECONDS))
            self._store.kill(primary)
            trace.debug("fault: killed the store's primary")
            struck()
            await asyncio.to_thread(self._store.replace, primary)

    def crashed(self):
        """The replicas that ended by themselves."""
        return [f"on port {replica.port}" for replica in self._sound if not replica.running]

    def log_lines(self):
        for log in self._folder.glob("replica-*.log"):
            with log.open(errors="replace") as lines:
                yield from lines
