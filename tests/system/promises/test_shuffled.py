"""Shuffles questions, answers, repeats, cancels, expiry, hang-ups and deaths, and checks the promises at each step.

The seed chooses the moves, and the machine decides the races between them. A failure prints the moves so far.
For a longer search: PROMISE_SEEDS=100 python -m pytest tests/system/promises
"""

import asyncio
import os
import random

import pytest
from structlog.testing import capture_logs

from tests.support.scripted_clients import PATIENCE_SECONDS, until
from tests.system.faults.servers import UPSTREAMS
from tests.system.promises.moves import PARK_SECONDS, Moves
from tests.system.promises.promises import check_all
from tests.system.promises.world import World

STEPS = 120


async def step(moves, rng):
    is_race = rng.random() < 0.35
    for _ in range(rng.randint(2, 3) if is_race else 1):
        if possible := list(moves.possible(alone=not is_race)):
            [(_, move, arguments)] = rng.choices(possible, [weight for weight, *_ in possible])
            print(move.__name__, *arguments, end="; ")
            await move(*arguments)
        for _ in range(rng.randint(0, 8)):
            await asyncio.sleep(0)
    print()


# With one session for many calls, the moves suit only a server that can ask on a call's own stream.
# tests/behaviour/conversations/test_shuffled_questions.py covers the questions that name no call.
@pytest.mark.parametrize(("upstream", "state"), [*((name, "none") for name in UPSTREAMS), ("legacy-http", "auto")])
@pytest.mark.parametrize("seed", range(int(os.environ.get("PROMISE_SEEDS", "3"))))
async def test_the_promises_hold_after_every_step(rig, upstream, state, seed):
    rng = random.Random(f"{seed} {upstream}")
    with capture_logs() as logs:
        world = await World(rig, logs).start(upstream, state)
        rig.stack.push_async_callback(world.stop)
        moves = Moves(world, rng)
        for _ in range(STEPS):
            await step(moves, rng)
            await check_all(world, moves.owed)
        deadline = asyncio.get_running_loop().time() + PATIENCE_SECONDS
        while not await moves.wind_down():
            await check_all(world, moves.owed)
            left = [story for story in world.stories.values() if story.is_awaited or story.readers]
            assert asyncio.get_running_loop().time() < deadline, f"no hang: {left} never ended"
            await asyncio.sleep(0.005)
        await rig.clock.advance(PARK_SECONDS + 1)
        await until(
            lambda: not rig.metric("mcp_gateway_calls_in_flight") and not rig.metric("mcp_gateway_parked_calls")
        )
        await check_all(world, moves.owed)
    assert logs and any(map(world.deliveries, world.questions.values())), "the run tried nothing"
