"""Hiding, renaming and cache hints on the way out."""

from collections.abc import Callable

from gateway.core.exchange.call import Call
from gateway.core.log import log
from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.proxy.stages.policy.access import holds_scopes, note
from gateway.proxy.stages.policy.globs import expand_template
from gateway.proxy.stages.policy.ruleset import RouteRules, Verdict

# A list's method: the member that holds it, the kind of its entries, and what names an entry.
LISTS = {
    mcp.LIST_TOOLS: ("tools", "tool", "name"),
    "prompts/list": ("prompts", "prompt", "name"),
    "resources/list": ("resources", "resource", "uri"),
    "resources/templates/list": ("resourceTemplates", "resource", "uriTemplate"),
}


def shape_result(call: Call, rules: RouteRules, verdict: Verdict, result: Json) -> Json:
    is_guarded = False
    if call.method in LISTS:
        result = _shape_list(call, rules, result)
    elif call.method == mcp.READ_RESOURCE and rules.names("resource"):
        result, is_guarded = _shape_contents(call, rules, result)
    elif call.method in mcp.SKILL_METHODS and rules.names("resource"):
        result = _shape_skills(call, rules, result)
    elif call.method == mcp.COMPLETE and rules.names("resource"):
        result = _shape_completion(call, rules, result)
    if call.client.era == "modern" and call.method in mcp.CACHEABLE:
        result = _with_cache_hints(call, verdict, result)
        if verdict.scope_rules or is_guarded:  # a shared cache would serve it to callers who lack the scopes
            result = result | {"cacheScope": "private"}
    return result


def _keep(holder: Json, member: str, wanted: Callable[[object], bool]) -> Json:
    items = holder.get(member)
    if not isinstance(items, list) or len(kept := list(filter(wanted, items))) == len(items):
        return holder
    return holder | {member: kept}


def _shape_list(call: Call, rules: RouteRules, page: Json) -> Json:
    member, kind, key = LISTS[call.method]
    if not isinstance(entries := page.get(member), list) or not rules.names(kind):
        return page
    shaped = []
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(name := entry.get(key), str):
            shaped.append(entry)
            continue
        if (rule := rules.near_miss(kind, name)) is not None:
            log.warning("rule_nearly_matches", route=call.route, rule=rule.label, kind=kind, server_name=name[:200])
        shown = rules.shown_name(kind, name)
        if shown != name:
            note(call, rules.verdict(kind, name).rules["hide" if shown is None else "rename"])
        if shown is None:
            continue
        if (owner := rules.server_name(kind, shown)) == name:
            shaped.append(entry if shown == name else entry | {key: shown})
        else:
            log.warning("rename_shadows", route=call.route, kind=kind, left_out=name[:200], name_leads_to=owner)
    return page | {member: shaped}


def _shape_contents(call: Call, rules: RouteRules, result: Json) -> tuple[Json, bool]:
    """Reading a folder may return what is in it. Also says whether any part needs scopes."""
    verdicts = []

    def is_readable(part: object) -> bool:
        if not isinstance(part, dict) or not isinstance(uri := part.get("uri"), str):
            return True
        verdicts.append(verdict := rules.verdict("resource", uri))
        return not verdict.get("hide") and holds_scopes(call.caller, verdict)

    return _keep(result, "contents", is_readable), any(verdict.scope_rules for verdict in verdicts)


def _shape_skills(call: Call, rules: RouteRules, result: Json) -> Json:
    """A skill is the resource of its SKILL.md. It names its files, and a directory names what is in it."""

    def is_shown(entry: object) -> bool:
        if not isinstance(entry, dict) or not isinstance(uri := entry.get("uri"), str):
            return True
        # `skill://a/*` hides the folder `skill://a` too.
        for spelling in (uri, f"{uri}/") if entry.get("mimeType") == "inode/directory" else (uri,):
            if (verdict := rules.verdict("resource", spelling)).get("hide"):
                note(call, verdict.rules["hide"])
                return False
        return True

    def with_shown_files(skill: object) -> object:
        return _keep(skill, "resources", is_shown) if isinstance(skill, dict) else skill

    result = _keep(_keep(result, "resources", is_shown), "skills", is_shown)
    if isinstance(skills := result.get("skills"), list):
        result = result | {"skills": list(map(with_shown_files, skills))}
    if "skill" in result:
        result = result | {"skill": with_shown_files(result["skill"])}
    return result


def _shape_completion(call: Call, rules: RouteRules, result: Json) -> Json:
    """A template that is shown must not suggest the resources that are hidden."""
    template = call.params["ref"].get("uri")
    argument = jsonrpc.object_at(call.params, "argument").get("name")
    if not isinstance(template, str) or not isinstance(argument, str):
        return result
    given = jsonrpc.object_at(jsonrpc.object_at(call.params, "context"), "arguments")

    def is_shown(value: object) -> bool:
        verdict = rules.verdict("resource", expand_template(template, given | {argument: value}))
        if is_hidden := verdict.get("hide"):
            note(call, verdict.rules["hide"])
        return not is_hidden

    completion = jsonrpc.object_at(result, "completion")
    if (kept := _keep(completion, "values", is_shown)) is completion:
        return result
    return result | {"completion": {name: value for name, value in kept.items() if name != "total"}}


def _with_cache_hints(call: Call, verdict: Verdict, result: Json) -> Json:
    for hint in ("ttlMs", "cacheScope"):
        if hint in verdict.rules:
            note(call, verdict.rules[hint])
            result = result | {hint: verdict.get(hint)}
    return result
