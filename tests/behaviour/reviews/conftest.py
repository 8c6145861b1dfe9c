import pytest

from tests.support.browser import page  # noqa: F401
from tests.support.clock import ManualClock
from tests.support.deployments import KEY
from tests.support.memory_store import MemoryStore


@pytest.fixture
def start_replicas(rig):
    """Gateways that share one store. Its time stands still, so no lease runs out by chance."""

    async def start(server, count, settings, store=None):
        store = store or MemoryStore(ManualClock())
        return [await rig.serve(server, {"state_keys": KEY} | settings, store=store) for _ in range(count)]

    return start
