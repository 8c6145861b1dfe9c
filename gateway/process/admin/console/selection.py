"""Which calls a page shows: its filters and its place in the list, as they stand in its address."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self
from urllib.parse import urlencode

from gateway.process.admin.console.records import LONGEST_NAME, CallRecord
from gateway_rules import is_modern

CALLS_PER_PAGE = 25
KINDS: dict[str, Callable[[CallRecord], bool]] = {
    "all": lambda call: True,
    "questions": lambda call: call.involves_questions,
    "failed": lambda call: call.ending is not None and call.ending.failed,
    "legacy": lambda call: not is_modern(call.client_revision),
}


@dataclass(slots=True, frozen=True)
class CallsPage:
    calls: list[CallRecord]
    # The addresses of the neighbouring pages, where there are any.
    newer: str | None
    older: str | None


@dataclass(slots=True, frozen=True)
class CallFilter:
    show: str = "all"
    tool: str = ""
    client: str = ""
    caller: str = ""
    # Only the calls with a lower number, or with 0 the newest.
    before: int = 0
    live: bool = False

    @classmethod
    def of_query(cls, query: Mapping[str, str]) -> Self:
        tool, client, caller = (query.get(name, "").strip()[:LONGEST_NAME] for name in ("tool", "client", "caller"))
        before = int(query["before"]) if re.fullmatch("[0-9]{1,18}", query.get("before", "")) else 0
        return cls(query.get("show", "all"), tool, client, caller, before, "live" in query)

    @property
    def has_names(self) -> bool:
        return bool(self.tool or self.client or self.caller)

    def link(self, **changes: Any) -> str:
        defaults = asdict(CallFilter())
        members = {name: value for name, value in asdict(replace(self, **changes)).items() if value != defaults[name]}
        query = urlencode(members | ({"live": 1} if "live" in members else {}), errors="replace")
        return f"/console?{query}" if query else "/console"

    def matches_names(self, tool: str | None, client: str | None, caller: str) -> bool:
        """Any part of a name will do, in any case."""
        pairs = ((self.tool, tool), (self.client, client), (self.caller, caller))
        return all(wanted.casefold() in (name or "").casefold() for wanted, name in pairs)

    def page(self, records: list[CallRecord], opened: Collection[str]) -> CallsPage:
        """The calls that are `opened` in the browser stay on the page, however many newer ones have come."""
        is_of_kind = KINDS[self.show]
        calls = [
            call
            for call in records
            if is_of_kind(call) and self.matches_names(call.name or call.method, call.client, call.caller)
        ]
        start = sum(call.number >= self.before for call in calls) if self.before else 0
        end = start + CALLS_PER_PAGE
        newer = older = None
        if start:
            newer = self.link(before=calls[start - CALLS_PER_PAGE - 1].number if start > CALLS_PER_PAGE else 0)
        if len(calls) > end:
            older = self.link(before=calls[end - 1].number)
        return CallsPage(calls[start:end] + [call for call in calls[end:] if call.id in opened], newer, older)
