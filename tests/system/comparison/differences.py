"""The differences that docs/conformance.md explains. Any other difference fails the comparison.

Each function takes the transcripts of the direct run and of the run through the gateway, and removes one difference.
"""

import copy
import json
import re

SERVER_INFO = "io.modelcontextprotocol/serverInfo"
CHANGES = ("notifications/tools/list_changed", "notifications/resources/updated")


def _results(transcript):
    return [outcome["result"] for outcome in transcript["outcomes"] if "result" in outcome]


def revision(direct, through):
    if direct["revision"] == "2024-11-05" and through["revision"] == "2025-11-25":
        through["revision"] = direct["revision"]


def envelope(direct, through):
    if direct["revision"] != through["revision"] == "2026-07-28":
        through["revision"] = direct["revision"]
        for result in _results(through):
            for name, value in {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}.items():
                assert result.pop(name, value) == value
            assert result["_meta"].pop(SERVER_INFO)["name"]
            if not result["_meta"]:
                del result["_meta"]


def execution(direct, through):
    for tool in _results(direct)[0]["tools"]:
        tool.pop("execution", None)


def not_found(direct, through):
    for first, second in zip(direct["outcomes"], through["outcomes"], strict=True):
        if "error" in first and "uri" in (data := second.get("error", {}).get("data") or {}):
            first["error"] |= {"code": -32602, "data": {"uri": data["uri"]}}


def changes(direct, through):
    direct["notifications"] = [message for message in direct["notifications"] if message["method"] not in CHANGES]


def handles(direct, through):
    tools = _results(through)[0]["tools"]
    if opener := [tool for tool in tools if tool["name"] == "open_session"]:
        tools.remove(opener[0])
        for schema, own in zip((tool["inputSchema"] for tool in tools), _results(direct)[0]["tools"], strict=True):
            del schema["properties"]["session_id"]
            schema["required"].remove("session_id")
            for name in ("properties", "required"):
                if not schema[name] and name not in own["inputSchema"]:
                    del schema[name]


def repair(direct, through):
    if direct["outcomes"][0].get("error", {}).get("code") == "INVALID_RESULT":
        assert _results(through)[0]["tools"]
        del direct["outcomes"][0], through["outcomes"][0]


WITHIN_AN_ERA = {"revision": revision, "repair": repair}
ACROSS_ERAS = {
    "envelope": envelope,
    "execution": execution,
    "not found": not_found,
    "changes": changes,
    "handles": handles,
}


def without_times(value):
    """Nushell puts the time into each result."""
    return json.loads(re.sub(r"\d{4}-\d\d-\d\dT[\d:.]+\+00:00", "TIME", json.dumps(value)))


def without_client_details(transcript):
    """A copy without what the SDKs add themselves: their progress tokens, and TypeScript 1.x's prefix to an error."""
    transcript = without_times(vars(transcript))
    for message in transcript["notifications"]:
        message.pop("jsonrpc", None)
        message.get("params", {}).pop("progressToken", None)
    for outcome in transcript["outcomes"]:
        if "error" in outcome:
            outcome["error"]["message"] = re.sub(r"^(MCP error -?\d+: )+", "", outcome["error"]["message"])
    # Changes travel on another stream than progress, so only the order within each kind is fixed.
    transcript["notifications"].sort(key=lambda message: message["method"])
    return transcript


def explain(direct, through, differences):
    """The names of the differences that were needed to make the two transcripts equal."""
    needed = []
    for name, remove in differences.items():
        before = copy.deepcopy((direct, through))
        remove(direct, through)
        if (direct, through) != before:
            needed.append(name)
    assert through == direct
    return needed
