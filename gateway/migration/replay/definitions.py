"""Compares what two servers list: their tools, prompts, resources and templates."""

from collections.abc import Iterator
from typing import Any

from gateway.core.exchange.outcome import Outcome
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json, without_none
from gateway.migration.paths import Place
from gateway.migration.replay.diff import ABSENT, Change, Differ
from gateway.migration.replay.normal_form import normal_outcome
from gateway.migration.replay.schemas import GradedChange, SchemaComparison
from gateway.migration.replay.words import name_parts

# For each list's method, all of its items.
Definitions = dict[str, list[Json]]

_FOR_PEOPLE = frozenset({"name", "title", "description", "icons", "annotations", "size"})
# For each hint, its default, and the value with which hosts stop asking before a call.
_HINTS = {"readOnlyHint": (False, True), "destructiveHint": (True, False), "idempotentHint": (False, True)}
_READING = frozenset({"get", "list", "read", "search", "find", "show", "describe", "view", "count", "lookup"})


def only_reads(tool: Json) -> bool:
    """By its hint. Many servers give none, and then the verb that begins its name decides."""
    hint = jsonrpc.object_at(tool, "annotations").get("readOnlyHint")
    return hint is True or (hint is None and not _READING.isdisjoint(name_parts(tool["name"])[:1]))


def items_in(method: str, page: Outcome) -> list[Json]:
    member, identity, *_ = mcp.LISTS[method]
    items = None if page.is_error else page.body.get(member)
    listed = items if isinstance(items, list) else []
    return [item for item in listed if isinstance(item, dict) and isinstance(item.get(identity), str)]


def definition_changes(
    method: str, old: list[Json], new: list[Json], *, is_whole: bool = True
) -> Iterator[GradedChange]:
    """The third step of each place is the item's name. If `old` is only a page, nothing can be called new."""
    member, kind = mcp.LISTS[method].member, mcp.LISTS[method].kind
    before, after = _by_name(method, old), _by_name(method, new)
    for name in before | after:
        place = ("result", member, name)
        if name not in after:
            yield GradedChange(Change(place, before[name], ABSENT), True, f"The {kind} is gone")
        elif name in before:
            yield from _in_item(before[name], after[name], place)
        elif is_whole:
            yield GradedChange(Change(place, ABSENT, after[name]), False, f"The {kind} is new")


def _by_name(method: str, items: list[Json]) -> dict[str, Json]:
    member, identity, *_ = mcp.LISTS[method]
    unique = {item[identity]: item for item in items_in(method, Outcome({member: items}))}
    named: dict[str, Json] = normal_outcome(method, {}, Outcome({member: list(unique.values())}))[1][member]
    return {name: without_none(item) for name, item in named.items()}


def _in_item(old: Json, new: Json, outer: Place) -> Iterator[GradedChange]:
    for member in old | new:
        place, before, after = (*outer, member), old.get(member, ABSENT), new.get(member, ABSENT)
        if member == "arguments":
            yield from SchemaComparison(arguments_as_schema(before), arguments_as_schema(after), is_input=True).changes(
                place
            )
        elif member in ("inputSchema", "outputSchema") and ABSENT not in (before, after):
            yield from SchemaComparison(before, after, is_input=member == "inputSchema").changes(place)
        elif member == "annotations" and outer[1] == "tools":
            yield from _in_hints(before, after, place)
        else:
            for change in Differ().changes(before, after, place):
                is_breaking = member not in _FOR_PEOPLE and change.recorded is not ABSENT
                what = "is new" if before is ABSENT else "is gone" if after is ABSENT else "changed"
                yield GradedChange(change, is_breaking, f"Its {member} {what}")


def _in_hints(old: Any, new: Any, place: Place) -> Iterator[GradedChange]:
    """Hosts decide by these whether to ask before a call, so one that is taken back changes what users meet."""
    before, after = (side if isinstance(side, dict) else {} for side in (old, new))
    taken_back = [
        hint
        for hint, (default, trusted) in _HINTS.items()
        if before.get(hint, default) is trusted and after.get(hint, default) is not trusted
    ]
    if taken_back:
        yield GradedChange(Change(place, old, new), True, f"Hosts can no longer rely on its {' and '.join(taken_back)}")
    elif before != after:
        yield GradedChange(Change(place, old, new), False, f"Its annotations {'changed' if before else 'are new'}")


def arguments_as_schema(arguments: Any) -> Json:
    """A prompt's arguments follow the same rules as a tool's."""
    listed = [item for item in arguments if isinstance(item, dict)] if isinstance(arguments, list) else []
    wording = ("title", "description")
    return {
        "properties": {str(item.get("name")): {key: item[key] for key in wording if item.get(key)} for item in listed},
        "required": [str(item.get("name")) for item in listed if item.get("required") is True],
    }
