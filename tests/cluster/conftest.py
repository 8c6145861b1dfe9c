import asyncio
import base64

import pytest

from gateway.cluster.store import MemoryStore, StoreDown
from tests.support.processes import free_port
from tests.support.tools import require

KEY = base64.b64encode(b"k" * 32).decode()


class Wire:
    """One replica's connection to the shared store, which a test can cut."""

    def __init__(self, store):
        self.store, self.is_cut = store, False

    @property
    def is_up(self):
        return not self.is_cut

    def __getattr__(self, name):
        async def operation(*args):
            if self.is_cut and name != "close":
                raise StoreDown
            return await getattr(self.store, name)(*args)

        return operation

    async def pop(self, queue, wait):
        # In short waits, so that a cut takes effect at once.
        if self.is_cut:
            raise StoreDown
        return await self.store.pop(queue, 0.01)


class Replicas:
    """Gateways in the test's event loop, joined by one store."""

    def __init__(self, rig):
        self.rig, self.store, self.wires = rig, MemoryStore(), {}

    async def start(self, target, count=2, settings=None):
        started = []
        for _ in range(count):
            wire = Wire(self.store)
            gateway = await self.rig.serve(target, {"state_keys": KEY} | (settings or {}), store=wire)
            gateway.url, self.wires[gateway] = gateway.url_of("default"), wire
            started.append(gateway)
        return started

    async def cut_off(self, gateway):
        """To the others it is dead: its lease has run out."""
        self.wires[gateway].is_cut = True
        await asyncio.sleep(0.02)
        await self.store.delete(f"replica:{gateway.shared.replica}")

    def reconnect(self, gateway):
        self.wires[gateway].is_cut = False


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
