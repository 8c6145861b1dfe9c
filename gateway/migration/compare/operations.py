"""What a server offers to be called: its tools, prompts, resources and templates, all in one shape."""

import re
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote

from gateway.core.wire import jsonrpc, mcp
from gateway.core.wire.codec import Json
from gateway.migration.replay.definitions import Definitions, arguments_as_schema, only_reads
from gateway.migration.replay.schemas import required_in
from gateway.migration.replay.words import name_parts, nouns_in

_CREATING = frozenset({"create", "add", "new", "write", "make", "insert", "save", "put", "open", "register", "store"})
_REMOVING = frozenset({"delete", "remove", "drop", "clear", "reset", "cancel", "purge", "close", "move", "rename"})
_VARIABLE = re.compile(r"\{\+?(\w+)\*?\}")
_MOST_RESOURCES = 20


@dataclass(frozen=True, eq=False)
class Operation:
    method: str
    name: str
    schema: Json
    is_read: bool = True

    @property
    def properties(self) -> Json:
        return jsonrpc.object_at(self.schema, "properties")

    @property
    def creates(self) -> bool:
        return not self.is_read and not _CREATING.isdisjoint(name_parts(self.name))

    @property
    def removes(self) -> bool:
        return not self.is_read and not _REMOVING.isdisjoint(name_parts(self.name))

    @cached_property
    def nouns(self) -> frozenset[str]:
        """What it is about, as far as its names tell."""
        return nouns_in(self.name, *required_in(self.schema)) - _CREATING

    def params(self, arguments: Json) -> Json:
        if self.method == mcp.READ_RESOURCE:
            return {"uri": _VARIABLE.sub(lambda found: quote(str(arguments.get(found[1], ""))), self.name)}
        return {"name": self.name, "arguments": arguments}


def operations_in(lists: Definitions) -> list[Operation]:
    operations = [
        Operation(mcp.CALL_TOOL, tool["name"], jsonrpc.object_at(tool, "inputSchema"), only_reads(tool))
        for tool in lists.get(mcp.LIST_TOOLS, ())
    ]
    for prompt in lists.get("prompts/list", ()):
        operations.append(Operation(mcp.GET_PROMPT, prompt["name"], arguments_as_schema(prompt.get("arguments"))))
    for resource in lists.get("resources/list", [])[:_MOST_RESOURCES]:
        operations.append(Operation(mcp.READ_RESOURCE, resource["uri"], {}))
    for template in lists.get("resources/templates/list", ()):
        variables = [{"name": name, "required": True} for name in _VARIABLE.findall(template["uriTemplate"])]
        operations.append(Operation(mcp.READ_RESOURCE, template["uriTemplate"], arguments_as_schema(variables)))
    return operations
