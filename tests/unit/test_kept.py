"""Whatever is added, fetched and removed, `Kept` stays within its limits and lets the right things go."""

import random

import pytest

from gateway.core.kept import Kept
from tests.support.clock import ManualClock

MAX_COUNT, MAX_BYTES, USUAL_SECONDS = 5, 100, 10


@pytest.mark.parametrize("seed", range(20))
async def test_random_use(seed):
    chance, clock = random.Random(seed), ManualClock()
    due, awaited, sizes = {}, set(), {}

    def gave_way(item):
        assert len(due) > MAX_COUNT or sum(sizes[each] for each in due) > MAX_BYTES
        if item in awaited:
            assert awaited.issuperset(due) and item == min(due) and len(due) > 1
        del due[item]

    def expired(item):
        assert due.pop(item) <= clock.now() + 0.01

    kept = Kept(clock, gave_way, max_count=MAX_COUNT, max_bytes=MAX_BYTES, seconds=USUAL_SECONDS, on_expiry=expired)
    for item in range(200):
        seconds, is_fetched = chance.choice([None, 3, 30]), chance.random() < 0.3
        due[item], sizes[item] = clock.now() + (seconds or USUAL_SECONDS), chance.choice([0, 10, 40, 150])
        if not is_fetched:
            awaited.add(item)
        kept.add(item, sizes[item], seconds=seconds, is_fetched=is_fetched)
        assert len(due) == 1 or (len(due) <= MAX_COUNT and sum(sizes[each] for each in due) <= MAX_BYTES)

        other, step = chance.randint(item - 4, item), chance.choice(["fetch", "remove", "wait"])
        if step == "fetch":
            kept.mark_fetched(other)
            awaited.discard(other)
        elif step == "remove":
            kept.remove(other)
            due.pop(other, None)
        else:
            await clock.advance(4)
        assert {*kept.awaited, *kept.fetched} == due.keys()
        assert all(moment > clock.now() for moment in due.values())
