"""Waits for the gateway in tests of approvals."""

import asyncio

from tests.support.processes import PATIENCE_SECONDS

HOLD = 50


async def eventually(condition):
    """With time for processes to start."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return value


async def held_open(rig):
    """Returns when a retry is held, and the call that its answer woke has begun its own wait."""
    await eventually(lambda: rig.clock.has_timer(HOLD))
    for _ in range(5):
        await asyncio.sleep(0)
