"""Brings a record that an earlier release stored into today's form, so that no other module knows an old one."""

from gateway.core.wire.codec import Json


def in_current_form(key: str, record: Json) -> Json:
    point = record.get("resume") if key.startswith("call:") else None
    if point is not None and "has_other_calls" not in point:
        # Release 0.1.0 gave the requests of different sessions the same ids, so resuming this one's stream could bring
        # another session's messages. Nobody takes a spent round over, and its client hears that the outcome is unknown.
        return record | {"spent": True}
    return record
