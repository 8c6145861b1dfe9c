"""Finds the guards that match nothing, such as a `hide` with a typo, which leaves its tool exposed.

A rule may be meant for any one of the routes that it covers. So a pattern matches nothing only once all of those
routes have listed what they have. One of them may never be used, so a near miss is reported at once.
"""

import difflib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gateway.config.settings import RouteSettings
from gateway.core.log import log
from gateway.core.wire import mcp
from gateway.core.wire.codec import Json
from gateway.proxy.stages.policy.access import KIND_IN_LIST
from gateway.proxy.stages.policy.annotations import is_destructive
from gateway.proxy.stages.policy.ruleset import LoadedRule, RouteRules, Uri, UriGlobs, compile_globs

# Looking for a near miss costs a comparison for each name, so only a few patterns get one.
_MAX_SEARCHES, _LONGEST_NAME, _NEAR = 20, 200, 0.9


class Guard(NamedTuple):
    """One pattern of a rule that restricts."""

    rule: str
    kind: str
    pattern: str


class Coverage:
    """What the servers have listed since the rules were loaded."""

    def __init__(self, routes: Mapping[str, RouteSettings]) -> None:
        self._routes = routes
        self._matched: set[Guard] = set()
        # Each is a route and the method of a list.
        self._begun: set[tuple[str, str]] = set()
        self._listed: set[tuple[str, str]] = set()

    def watch(self, route: str, rules: RouteRules, method: str, params: Json, page: Json) -> None:
        """Takes a page that a client asked for. Only a route's first whole list is looked at."""
        if params.get("cursor") is None:
            self._begun.add((route, method))
        if (route, method) in self._begun and (route, method) not in self._listed:
            entries = page.get(mcp.LISTS[method].member)
            self.note(route, rules, method, entries, is_last=page.get("nextCursor") is None)
            names = [name[:_LONGEST_NAME] for name in mcp.named_entries(entries, mcp.LISTS[method].key)]
            for number, (guard, is_certain) in enumerate(self.unmatched(rules, KIND_IN_LIST[method])):
                if is_certain:
                    log.warning("guard_matches_nothing", route=route, **guard._asdict())
                elif number < _MAX_SEARCHES and (near := difflib.get_close_matches(guard.pattern, names, 1, _NEAR)):
                    log.warning("guard_nearly_matches", route=route, **guard._asdict(), server_name=near[0])

    def note(self, route: str, rules: RouteRules, method: str, entries: object, *, is_last: bool = True) -> None:
        kind, named = KIND_IN_LIST[method], mcp.named_entries(entries, mcp.LISTS[method].key)
        self._matched |= {guard for guard, rule in self._open(rules, kind) if _matches(guard, rule, named)}
        if is_last:
            self._listed.add((route, method))

    def unmatched(self, rules: RouteRules, *kinds: str) -> Iterator[tuple[Guard, bool]]:
        """The guards of one route that have matched nothing, each with whether all its lists have been seen."""
        for guard, rule in self._open(rules, *kinds):
            methods = [method for method, kind in KIND_IN_LIST.items() if kind == guard.kind]
            routes = (name for name in self._routes if self._covers(rule, guard, name))
            yield guard, all((route, method) in self._listed for route in routes for method in methods)

    def _open(self, rules: RouteRules, *kinds: str) -> Iterator[tuple[Guard, LoadedRule]]:
        for rule in rules.rules:
            if rule.kind in kinds and rule.is_guard:
                guards = (Guard(rule.label, rule.kind, pattern) for pattern in rule.globs if pattern != "*")
                yield from ((guard, rule) for guard in guards if guard not in self._matched)

    def _covers(self, rule: LoadedRule, guard: Guard, route: str) -> bool:
        if rule.label == "hidden_tools":  # each route has a rule of its own, even for a list at the top level
            return guard.pattern in self._routes[route].hidden_tools
        return rule.covers_route(route)


def _matches(guard: Guard, rule: LoadedRule, entries: Mapping[str, Json]) -> bool:
    if guard.kind == "resource":
        # A template stands for resources that no list names.
        beginnings = tuple(name.partition("{")[0] for name in entries if "{" in name)
        return guard.pattern.startswith(beginnings) or any(map(UriGlobs([guard.pattern]).may_match, map(Uri, entries)))
    is_glob = "*" in guard.pattern or "?" in guard.pattern
    names = filter(compile_globs([guard.pattern]).match, entries) if is_glob else {guard.pattern} & entries.keys()
    return any(rule.source.match.destructiveHint in (None, is_destructive(entries[name])) for name in names)
