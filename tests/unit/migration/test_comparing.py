"""How the work of a comparison grows, and which dates may differ. Work is counted in function calls, not in time."""

import cProfile
import pstats
import random
from datetime import UTC, datetime, timedelta

import pytest

from gateway.core.exchange.outcome import Outcome
from gateway.migration.recording.conversation import RecordedCall
from gateway.migration.replay.baseline import Variation
from gateway.migration.replay.diff import Differ
from gateway.migration.replay.ids import CallIds, IdMap, IdSources

ANY_ORDER = [Variation.model_validate({"path": "**", "as": "order"})]


def learn_a_table(size, chance):
    old, new = ([[chance.randrange(10**6) for _ in range(40)] for _ in range(size // 10)] for _ in range(2))
    assert not Differ(learned=set()).changes(old, new, ("result",))


def shuffled_rows(size, chance):
    old = [{"name": f"row{number}", "tags": ["a", "b"], "size": number} for number in range(size)]
    new = chance.sample([row | {"size": -row["size"] - 1} for row in old], size)
    changes = Differ(variations=ANY_ORDER).changes(old, new, ("result",))
    assert [change.place[-1] for change in changes] == ["size"] * size


def a_variation_for_each_value(size, chance):
    old, new = ({f"key{number}": chance.random() for number in range(size)} for _ in range(2))
    variations = [Variation.model_validate({"path": f"result.{key}", "as": "number"}) for key in old]
    assert not Differ(variations=variations).changes(old, new, ("result",))


def reworded_ids(size, chance):
    old, new = ([f"inv_{chance.getrandbits(48):012x}" for _ in range(size)] for _ in range(2))
    listed, sources = {"text": "Found " + ", ".join(old)}, IdSources()
    sources.read(RecordedCall("", "tools/call", {"name": "list"}, "", {}, outcome=Outcome(listed)))
    sources.read(RecordedCall("", "tools/call", {"name": "get", "arguments": {"id": old[0]}}, "", {}))
    ids = IdMap(sources.found)
    CallIds(ids, "list").follow_the_rest(listed, {"text": "There are " + " and ".join(new)})
    assert sources.found and not ids.followed  # nothing says which is which


@pytest.mark.parametrize("work", [learn_a_table, shuffled_rows, a_variation_for_each_value, reworded_ids])
def test_ten_times_the_input_is_at_most_twelve_times_the_work(work):
    calls = []
    for size in (40, 400):
        with cProfile.Profile() as profile:
            work(size, random.Random(1))
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] <= 12 * calls[0]


@pytest.mark.parametrize(
    ("pattern", "ahead", "moved", "is_same"),
    [
        ("%Y-%m-%d", 0, 3, True),
        ("Due on %Y-%m-%d.", 30, 3, True),
        ("report-%Y-%m-%d", 0, 3, True),
        ("%Y-%m-%dT%H:%MZ", 0, 3, True),
        ("Added on %A, %B %d, %Y.", 0, 3, True),
        ("%d %b %Y", 30, 3, True),
        ("%m/%d/%Y", 0, 3, True),
        ("%d.%m.%Y", 0, 3, True),
        ("%Y/%m/%d", 0, 3, True),
        ("%B %d, %Y", 0, 4, False),
        ("%Y-%m-%d", 0, 5, False),
        ("%Y-%m-%dT%H:%MZ", 0, 3.1, False),
    ],
)
def test_a_date_may_move_on_with_the_clock(pattern, ahead, moved, is_same):
    then = datetime.now(UTC) - timedelta(days=3)
    old, new = ((then + timedelta(days=ahead + days)).strftime(pattern) for days in (0, moved))
    assert Differ(variations=(), recorded_at=then).is_same(old, new, ("result",)) == is_same
