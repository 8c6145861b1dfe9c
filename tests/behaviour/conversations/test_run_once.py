"""A stdio server that can run only once."""

import sys
from pathlib import Path

import pytest

from tests.behaviour.bridging.helpers import ALICE, BOB
from tests.behaviour.conversations.helpers import connected, where
from tests.support.processes import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def once(tmp_path):
    log = tmp_path / "starts"
    return [sys.executable, "-S", Path(__file__).with_name("once_server.py"), free_port(), log], log


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_with_default_settings_no_second_process_is_started_beside_it(rig, once, era):
    command, starts = once
    for _ in range(3):
        gateway = await rig.serve(command)
        client = await connected(rig) if era == "modern" else await rig.legacy()
        assert await where(client) == await where(client)
        await gateway.close()
    assert set(starts.read_text().split()) == {"started"}


async def test_an_idle_conversation_makes_way_for_the_next_and_is_told(rig, once):
    await rig.serve(once[0])
    alice, bob = rig.modern(headers=ALICE), rig.modern(headers=BOB)
    first, second = await where(alice), await where(bob)
    assert first != second
    assert await where(alice) == "lost"


async def test_under_shared_one_process_serves_everyone(rig, once):
    command, starts = once
    await rig.serve(command, {"sessions.state": "shared"})
    clients = [rig.modern(headers=ALICE), rig.modern({}, BOB), await rig.legacy(), await rig.legacy()]
    assert len({await where(client) for client in clients}) == 1
    assert set(starts.read_text().split()) == {"started"}
