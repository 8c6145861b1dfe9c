"""Shared by the rule tests."""

import copy
import json

from gateway_rules import Translation

V2024, MARCH, JUNE, NOVEMBER, MODERN = "2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"
CALL, ELICIT, SAMPLE = "tools/call", "elicitation/create", "sampling/createMessage"
CLIENT_SENDS = ("request", "answer", "client_capabilities")


def translation(client, server, dumps=json.dumps):
    fired = []
    return Translation(client, server, dumps=dumps, fired=fired.append), fired


def send(sender, receiver, kind, method, value, request=None):
    """Translate one message, checking what holds for all of them. Returns it with the rules that fired."""
    client, server = (sender, receiver) if kind in CLIENT_SENDS else (receiver, sender)
    between, fired = translation(client, server)
    before = copy.deepcopy((value, request))
    if kind == "question":
        translated = between.question(method, value)[0]
    elif kind == "answer":
        map_answer = between.question(method, request or {})[1]
        fired.clear()
        translated = map_answer(value)
    elif kind in ("result", "error"):
        translated = getattr(between, kind)(method, request, value)
    elif kind in ("request", "notification"):
        translated = getattr(between, kind)(method, value)
    else:
        translated = getattr(between, kind)(value)
    assert (value, request) == before, "the input was mutated"
    if fired:
        assert translated != value, "a rule fired and changed nothing"
    else:
        assert translated is value
    return translated, fired


def text(value):
    return {"type": "text", "text": value}


def form(required=None, **fields):
    schema = {"type": "object", "properties": fields}
    if required is not None:
        schema["required"] = required
    return {"message": "Go on?", "requestedSchema": schema}


def accept(content):
    return {"action": "accept", "content": content}
