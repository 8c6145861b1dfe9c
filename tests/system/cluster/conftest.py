import asyncio
from types import SimpleNamespace

import pytest

from gateway.cluster.store.base import StoreDown
from tests.support.clock import ManualClock
from tests.support.deployments import KEY
from tests.support.memory_store import MemoryStore
from tests.support.processes import free_port
from tests.support.scripted_clients import until
from tests.support.tools import require


class Wire:
    """One replica's connection to the shared store, which a test can cut, or hold up at one operation."""

    def __init__(self, store):
        self.store, self.operations = store, []
        # As with Redis, it is up again only after a ping.
        self.is_up = self.is_reachable = True
        # Gives the seconds that a command or its reply is on the way.
        self.latency = None
        self._popping, self._holds = None, {}

    def cut(self):
        self.is_up = self.is_reachable = False
        if self._popping is not None:
            self._popping.cancel()

    def hold(self, name, prefix):
        """The next such operation takes effect, but its reply waits for `release`, which may be given an error."""
        loop = asyncio.get_running_loop()
        self._holds[name, prefix] = hold = SimpleNamespace(reached=loop.create_future(), release=loop.create_future())
        return hold

    async def ping(self):
        if not self.is_reachable:
            raise StoreDown
        self.is_up = True

    async def _travel(self):
        if self.latency is not None:
            await asyncio.sleep(self.latency())

    def __getattr__(self, name):
        async def operation(*args):
            if not self.is_up and name != "close":
                raise StoreDown
            self.operations.append((name, *args[:1]))
            await self._travel()
            result = await getattr(self.store, name)(*args)
            await self._travel()
            if args and (hold := self._holds.pop((name, args[0].partition(":")[0]), None)):
                hold.reached.set_result(None)
                await hold.release
            return result

        return operation

    async def pop(self, queue, wait):
        if not self.is_up:
            raise StoreDown
        self._popping = popping = asyncio.ensure_future(self.store.pop(queue, wait))
        try:
            await asyncio.wait([popping])
        finally:
            popping.cancel()
        if popping.cancelled():
            raise StoreDown
        return popping.result()


class Replicas:
    """Gateways in the test's event loop, joined by one store. Its time stands still, so no lease runs out by chance."""

    def __init__(self, rig):
        self.rig, self.store, self.wires = rig, MemoryStore(ManualClock()), {}

    async def start(self, target, count=2, settings=None):
        started = []
        for _ in range(count):
            wire = Wire(self.store)
            gateway = await self.rig.serve(target, {"state_keys": KEY} | (settings or {}), store=wire)
            self.wires[gateway] = wire
            started.append(gateway)
        return started

    async def cut_off(self, gateway):
        """To the others it is dead: its lease has run out."""
        self.wires[gateway].cut()
        await self.store.delete(f"replica:{gateway.shared.replica}")

    async def reconnect(self, gateway):
        self.wires[gateway].is_reachable = True
        await until(lambda: self.wires[gateway].is_up)

    def keys(self, kind):
        return [key for key in self.store._values if key.startswith(f"{kind}:")]

    def inbox(self, gateway):
        return self.store._queue(f"inbox:{gateway.shared.replica}")

    def empty(self):
        self.store._values.clear()


@pytest.fixture
def replicas(rig):
    return Replicas(rig)


@pytest.fixture
def start_redis(start_process, tmp_path):
    def start(*options, port=None):
        port = port or free_port()
        listen = [] if "--tls-port" in options else ["--port", port]
        command = [require("redis-server"), "--bind", "127.0.0.1", *listen, "--save", "", "--dir", tmp_path, *options]
        process = start_process(command, port=port)
        process.port, process.url = port, f"redis://127.0.0.1:{port}"
        return process

    return start
