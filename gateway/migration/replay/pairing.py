"""Says which items of two unordered lists are the same thing, in time that grows as the lists do.

Comparing every item with every other would be exact, and quadratic at each level of nesting. So items are paired
in steps: those that are equal, those that are equal but for ids and times, those that share words which few other
items have, and then the rest in their order.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from gateway.core.wire import codec
from gateway.migration.replay.words import Word, is_time, looks_generated, words_in

# A word that more items have says little about which of them is meant.
_MOST_NAMESAKES = 8


def pair_items(old: list[Any], new: list[Any]) -> Iterator[tuple[int | None, int | None]]:
    """The indexes of each pair. None stands in for the partner of an item that has none."""
    old_left, new_left = dict(enumerate(old)), dict(enumerate(new))
    for key in (codec.digest, _steady_words):
        yield from _with_equal_keys(old_left, new_left, key)
    for first, second in _likeliest_first(old_left, new_left):
        if first in old_left and second in new_left:
            del old_left[first], new_left[second]
            yield first, second
    yield from _with_equal_keys(old_left, new_left, lambda item: None)
    yield from ((index, None) for index in old_left)
    yield from ((None, index) for index in new_left)


def _with_equal_keys(
    old: dict[int, Any], new: dict[int, Any], key: Callable[[Any], Hashable]
) -> Iterator[tuple[int, int]]:
    """Takes the items that it pairs out of both tables."""
    waiting: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for index, item in new.items():
        waiting[key(item)].append(index)
    for first, item in list(old.items()):
        if partners := waiting.get(key(item)):
            second = partners.popleft()
            del old[first], new[second]
            yield first, second


def _steady_words(item: Any) -> Hashable:
    words = (word for word in words_in(item) if not (word.is_called_id or is_time(word.text)))
    return frozenset(Counter(_feature(word) for word in words if not looks_generated(word.text)).items())


def _feature(word: Word) -> tuple[str, str]:
    return word.label, word.text


def _likeliest_first(old: dict[int, Any], new: dict[int, Any]) -> list[tuple[int, int]]:
    holders: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for index, item in new.items():
        for feature in set(map(_feature, words_in(item))):
            holders[feature].append(index)
    shared: Counter[tuple[int, int]] = Counter()
    for first, item in old.items():
        for feature in set(map(_feature, words_in(item))):
            if len(holders[feature]) <= _MOST_NAMESAKES:
                shared.update((first, second) for second in holders[feature])
    return sorted(shared, key=lambda pair: (-shared[pair], pair))
