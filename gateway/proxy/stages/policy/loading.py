"""Reads a rule file, reports every mistake in it with its line, and adds the rules of a route's tool lists."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gateway.config.files import Document, Location, read_document, read_text
from gateway.config.settings import RouteSettings
from gateway.config.validation import describe_problem, location_of, resolve_path
from gateway.config.values import ConfigError
from gateway.proxy.stages.policy.apps import BUILT_IN_APPS, App
from gateway.proxy.stages.policy.format import (
    BUILT_IN,
    NOT_BY_ANNOTATION,
    NOT_BY_CLIENT,
    SUBJECTS,
    Match,
    OperatorRule,
    RuleFile,
)
from gateway.proxy.stages.policy.ruleset import LoadedRule, Uri, compile_globs

Mistake = tuple[Location, str]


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


def load_rules(
    path: Path,
    *,
    routes: Collection[str] | None = None,
    before_reading: Callable[[Path], object] = lambda path: None,
    replaces_rules: bool = False,
) -> list[LoadedRule]:
    """With `routes`, a rule that matches none of them is a mistake."""
    before_reading(path)
    document = read_document(path)
    # A file that was cut short after `rules:` must not end the rules that are in force.
    if not document.data or (replaces_rules and document.data.get("rules", []) is None):
        raise ConfigError(f"{path}:1: the file is empty; for no rules, write `rules: []`")
    mistakes: list[Mistake] = []
    loaded: list[LoadedRule] = []
    for index, rule in _well_formed(document, mistakes):
        own = list(_mistakes_in(rule, [earlier.source for earlier in loaded]))
        try:
            app = _load_app(rule.app, path, before_reading) if rule.app else None
        except ConfigError as error:
            app, own = None, [*own, (("app",), str(error))]
        loaded.append(LoadedRule(rule, rule.id or f"line {document.line(['rules', index])}", app))
        if routes is not None and not any(map(loaded[-1].covers_route, routes)):
            own.append((("match", "route"), f"this matches no route; the routes are {', '.join(routes)}"))
        mistakes += [(("rules", index, *location), cause) for location, cause in own]
    if mistakes:
        mistakes.sort(key=lambda mistake: document.line(mistake[0]) or 0)
        raise ConfigError("\n".join(dict.fromkeys(_explain(document, *mistake) for mistake in mistakes)))
    return loaded


def _well_formed(document: Document, mistakes: list[Mistake]) -> list[tuple[int, OperatorRule]]:
    """The rules that have the right shape, so that one run finds the mistakes in all of them."""
    try:
        return list(enumerate(RuleFile.model_validate(document.data).rules))
    except ValidationError as error:
        mistakes += [(location_of(problem), _describe(problem)) for problem in error.errors(include_input=False)]
    listed, wrong = document.data.get("rules"), {location[:2] for location, _ in mistakes}
    return [
        (index, OperatorRule.model_validate(rule))
        for index, rule in enumerate(listed if isinstance(listed, list) else ())
        if ("rules", index) not in wrong
    ]


def _describe(problem: Any) -> str:
    location = location_of(problem)
    if location == ("rules",) and problem["type"] == "list_type":
        return "expected a list; start each rule with -"
    if problem["type"] == "extra_forbidden" and len(location) == 3 and location[2] in Match.model_fields:
        return "this is a condition, so it belongs under `match`"
    return describe_problem(problem, RuleFile, "key")


def _explain(document: Document, location: Location, cause: str) -> str:
    inside = location[2:] if len(location) > 1 and location[0] == "rules" else location
    subject = ".".join(step for step in inside if isinstance(step, str))
    return f"{document.path}:{document.line(location) or 1}: {f'{subject}: ' if subject else ''}{cause}"


def _mistakes_in(rule: OperatorRule, earlier: list[OperatorRule]) -> Iterator[Mistake]:
    kind = rule.match.kinds[0] if rule.match.kinds else None
    if not rule.actions:
        yield (), f"this rule has no action; add one of {', '.join(SUBJECTS)}"
    if rule.id is not None and any(other.id == rule.id for other in earlier):
        yield ("id",), "an earlier rule has this id"
    if rule.timeouts is not None and not rule.timeouts.model_fields_set:
        yield ("timeouts",), "give park or silence"
    if rule.shadow is True and rule.match.tool is None:
        yield ("shadow",), "a shadow runs the tool a second time, so list the tools under `match`, or use read_only"
    for action in rule.actions:
        if kind not in SUBJECTS[action]:
            options = " or ".join(f"a {subject}" if subject else "the whole route" for subject in SUBJECTS[action])
            yield (
                (action,),
                f"this acts on {options}, but the rule matches {f'a {kind}' if kind else 'the whole route'}",
            )
        elif rule.match.client and action in NOT_BY_CLIENT:
            yield (action,), "this cannot depend on `client`, because a client can give any name"
        elif rule.match.destructiveHint is not None and action in NOT_BY_ANNOTATION:
            yield (action,), "this cannot depend on `destructiveHint`; match tools by name"
    is_named = kind in SUBJECTS["rename"] and rule.match.destructiveHint is None
    if rule.rename is not None and is_named and (cause := _rename_problem(rule, kind, earlier)):
        yield ("rename",), cause


def _rename_problem(rule: OperatorRule, kind: Any, earlier: list[OperatorRule]) -> str | None:
    assert rule.rename is not None
    glob, *more = getattr(rule.match, kind)
    if more or "?" in glob + rule.rename or glob.count("*") > 1:
        return "match one exact name, or one glob with a single *"
    if rule.rename.count("*") != glob.count("*"):
        return "the new name needs a * exactly when the glob has one"
    if kind == "tool" and not re.fullmatch(r"[\w./*-]{1,128}", rule.rename, re.ASCII):
        return "a tool's name is up to 128 letters, digits, _ - . and /"
    for other in earlier:
        is_rival = other.rename == rule.rename and other.match.route == rule.match.route
        if is_rival and getattr(other.match, kind) not in (None, [glob]):
            return f"an earlier rule gives this name to another {kind}"
    return None


def _load_app(name: str, rule_file: Path, before_reading: Callable[[Path], object]) -> App:
    if not name.startswith(BUILT_IN):
        path = resolve_path(name, rule_file.parent)
        before_reading(path)
    elif (known := BUILT_IN_APPS.get(name.removeprefix(BUILT_IN))) is not None:
        path = known
    else:
        raise ConfigError(f"the built-in Apps are {', '.join(BUILT_IN + name for name in BUILT_IN_APPS)}")
    html = read_text(path)
    if "<" not in html:
        raise ConfigError(f"{path}: this is not HTML")
    return App.of(path.stem, html)
