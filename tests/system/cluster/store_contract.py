"""What every store must do."""

import asyncio

from gateway.cluster.store.records import Records
from gateway.core.wire.sealing import Sealer

SEALER = Sealer([b"k" * 32])


async def check_values(store):
    assert await store.get("k") is None
    assert [await store.put("k", value, 60) for value in (b"1", b"\xff2")] == [False, True]
    assert await store.get("k") == b"\xff2"
    await store.delete("k")
    assert await store.get("k") is None


async def check_a_value_expires_and_reading_can_set_its_life(store):
    await store.put("k", b"1", 60)
    assert await store.get("k", 0.001) == b"1"
    await asyncio.sleep(0.01)  # Redis has a clock of its own
    assert await store.get("k") is None


async def check_exactly_one_swap_wins(store):
    for expected in (None, b"old"):
        wins = await asyncio.gather(*(store.swap("k", expected, b"%d" % n, 60) for n in range(50)))
        assert wins.count(True) == 1
        assert await store.get("k") == b"%d" % wins.index(True)
        await store.put("k", b"old", 60)


async def check_queues_keep_order_and_give_back_only_what_nobody_took(store):
    waiting = asyncio.create_task(store.pop("q", 30))
    await store.push("q", b"1", 60)
    assert await waiting == b"1"
    for item in (b"2", b"3", b"4"):
        await store.push("q", item, 60)
    assert [await store.retract("q", item) for item in (b"1", b"3")] == [False, True]
    assert [await store.pop("q", 0.01) for _ in range(3)] == [b"2", b"4", None]


async def check_concurrent_updates_lose_nothing(store):
    records = Records(store, SEALER)
    await asyncio.gather(*(records.update("k", lambda now, n=n: (now or {}) | {str(n): n}, 60) for n in range(10)))
    assert await records.read("k") == {str(n): n for n in range(10)}


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


async def check_all(store):
    for check in CHECKS:
        await store.delete("k")
        await check(store)
