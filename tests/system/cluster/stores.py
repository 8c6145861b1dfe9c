"""Real stores that can fail over: a primary with a copy, the same under Sentinel, and a cluster of two such shards."""

import contextlib

import redis

from tests.support.processes import free_port, wait_until

_QUICK_COPY = ("--repl-diskless-sync-delay", 0)


def ask(process, *words):
    with redis.Redis("127.0.0.1", process.port, protocol=2, decode_responses=True) as client:
        return client.execute_command(*words)


def wait_for_copy(primary):
    """Returns once the copy has all that was written so far."""
    written = ask(primary, "INFO")["master_repl_offset"]

    def has_all():
        copy = ask(primary, "INFO").get("slave0", {})
        return copy.get("state") == "online" and copy["offset"] >= written

    wait_until(has_all, "the copy")


def make_lag(copy):
    """It stays attached, and applies no more writes."""
    ask(copy, "CLIENT", "PAUSE", 600_000, "WRITE")


def primary_and_copy(start_redis):
    primary = start_redis(*_QUICK_COPY)
    copy = start_redis("--replicaof", "127.0.0.1", primary.port, "--repl-diskless-load", "swapdb")
    wait_for_copy(primary)
    return primary, copy


class UnderSentinel:
    def __init__(self, start_redis, start_process, folder):
        self.primary, self.copy = primary_and_copy(start_redis)
        port, config = free_port(), folder / "sentinel.conf"
        config.write_text(
            f"bind 127.0.0.1\nport {port}\ndir {folder}\nrequirepass watchword\n"
            f"sentinel monitor main 127.0.0.1 {self.primary.port} 1\n"
            # Sentinel pings once a second, so with a second or less it finds a healthy primary down.
            "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 2000\n"
        )
        sentinel = start_process([self.primary.command[0], config, "--sentinel"], port=port)
        wait_until(lambda: "+slave" in sentinel.logs(), "Sentinel to find the copy")
        self.sentinel_port = port
        # The first Sentinel is not there.
        url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{port}/main"
        self.settings = {"url": url, "sentinel_password": "watchword"}

    def fail_over(self):
        wait_for_copy(self.primary)
        self.primary.kill()

    def hand_over(self):
        """As for maintenance. The old primary runs on, and takes writes until Sentinel makes it a copy."""
        with redis.Redis("127.0.0.1", self.sentinel_port, password="watchword", protocol=2) as sentinel:

            def has_begun():
                with contextlib.suppress(redis.ResponseError):  # until Sentinel has heard from the copy
                    return sentinel.execute_command("SENTINEL", "FAILOVER", "main")

            wait_until(has_begun, "the planned failover")


class Sharded:
    def __init__(self, start_redis, start_process, folder):
        def start():
            bus = free_port()
            options = ["--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-config-file", f"{bus}.conf"]
            node = start_redis(*options, "--cluster-node-timeout", 2000, "--repl-diskless-load", "swapdb", *_QUICK_COPY)
            node.bus, node.id = bus, ask(node, "CLUSTER MYID")
            return node

        self.nodes = [start() for _ in range(4)]
        self.shards = [self.nodes[:2], self.nodes[2:]]
        for number, (primary, _) in enumerate(self.shards):
            ask(primary, "CLUSTER", "ADDSLOTSRANGE", number * 8192, number * 8192 + 8191)
        for node in self.nodes:
            for other in self.nodes:
                ask(node, "CLUSTER", "MEET", "127.0.0.1", other.port, other.bus)
        wait_until(lambda: all(ask(node, "CLUSTER INFO")["cluster_state"] == "ok" for node in self.nodes), "a cluster")
        for primary, copy in self.shards:
            ask(copy, "CLUSTER", "REPLICATE", primary.id)
        for primary, _ in self.shards:
            wait_for_copy(primary)
        # The only address that the gateway is given will fail.
        self.settings = {"url": f"redis+cluster://127.0.0.1:{self.nodes[0].port}"}

    @staticmethod
    def _knows_both_copies(node):
        return sum("slave" in other["flags"] for other in ask(node, "CLUSTER NODES").values()) == 2

    def fail_over(self):
        """One primary dies, and the other hands over as it does for maintenance."""
        (primary, copy), (_, other_copy) = self.shards
        # A primary ignores the request, or withholds its vote, until it has heard that the node is a copy.
        wait_until(lambda: all(self._knows_both_copies(node) for node in self.nodes), "the nodes to know the copies")
        ask(other_copy, "CLUSTER", "FAILOVER")
        wait_until(lambda: ask(other_copy, "INFO")["role"] == "master", "the planned failover")
        wait_for_copy(primary)
        primary.kill()
        ask(copy, "CLUSTER", "FAILOVER", "TAKEOVER")  # two primaries are too few for a vote
