"""Waits for the gateway in tests of approvals."""

import asyncio

from tests.support.scripted_clients import until

HOLD = 50


async def held_open(rig):
    """Returns when a retry is held, and the call that its answer woke has begun its own wait."""
    await until(lambda: rig.clock.has_timer(HOLD))
    for _ in range(5):
        await asyncio.sleep(0)
