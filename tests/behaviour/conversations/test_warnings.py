"""The start-up log says where the settings cannot keep state."""

import pytest
from structlog.testing import capture_logs

from tests.behaviour.bridging.helpers import served, stocked
from tests.support.deployments import KEY
from tests.support.memory_store import MemoryStore

PUBLIC = {"public_url": "https://mcp.example"}
REPLICAS = {"store.url": "redis://127.0.0.1:1", "state_keys": KEY}


def warnings(logs):
    return [line["error"].split()[0] for line in logs if line["event"] == "state_not_kept"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, []),
        (PUBLIC, ["Clients"]),
        (PUBLIC | {"sessions.state": "handles"}, []),
        (PUBLIC | {"upstream.era": "modern"}, []),
        (REPLICAS, ["Each"]),
        (REPLICAS | {"sessions.state": "kept"}, []),
    ],
    ids=str,
)
async def test_anonymous_callers_and_replicas_are_warned_of(rig, settings, expected):
    with capture_logs() as logs:
        await rig.serve(await stocked(rig), settings, store=MemoryStore(rig.clock) if "store.url" in settings else None)
    assert warnings(logs) == expected


async def test_the_first_call_that_gets_a_session_of_its_own_is_warned_of(rig):
    await served(rig, settings=PUBLIC)
    with capture_logs() as logs:
        for _ in range(2):
            await rig.modern().call("where")
    assert len(warnings(logs)) == 1
