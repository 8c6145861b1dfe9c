"""A route's `hidden_tools` and `only_tools`, as rules. They come after the file's, so that no rule undoes them."""

from collections.abc import Iterator
from typing import Any

from gateway.config.settings import RouteSettings
from gateway.proxy.stages.policy.format import Match, OperatorRule
from gateway.proxy.stages.policy.globs import Uri, compile_globs
from gateway.proxy.stages.policy.ruleset import LoadedRule


def _hiding(globs: list[str]) -> OperatorRule:
    return OperatorRule(match=Match.model_construct(tool=globs), hide=True)


class _HideUnlistedTools(LoadedRule):
    def __init__(self, listed: list[str]) -> None:
        super().__init__(_hiding(["*"]), "only_tools")
        self._listed = compile_globs(listed) if listed else None

    def actions_on(self, kind: str | None, name: str | Uri) -> dict[str, Any]:
        is_listed = self._listed is not None and isinstance(name, str) and self._listed.match(name)
        return {} if is_listed else super().actions_on(kind, name)


def rules_of_tool_lists(route: RouteSettings) -> Iterator[LoadedRule]:
    if route.hidden_tools:
        yield LoadedRule(_hiding(route.hidden_tools), "hidden_tools")
    if route.only_tools is not None:
        yield _HideUnlistedTools(route.only_tools)
