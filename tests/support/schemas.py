"""The specification's JSON Schema of each revision, as the official conformance suite bundles them.

To use the specification's own files, save each schema/REVISION/schema.json as REVISION.json in one folder, and set
MCP_SCHEMA_DIR to it.
"""

import functools
import json
import os
from pathlib import Path

import jsonschema

from tests.support.peers import node_script
from tests.support.processes import run

REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28")


@functools.cache
def official_schema(revision):
    if folder := os.environ.get("MCP_SCHEMA_DIR"):
        return json.loads((Path(folder) / f"{revision}.json").read_text())
    return _bundled()[revision]


@functools.cache
def _bundled():
    schemas = json.loads(run(node_script("print_schemas.mjs")).stdout)
    return dict(zip(REVISIONS, [_first_revision(schemas[0]), *schemas], strict=True))


def _first_revision(second):
    """The suite lacks 2024-11-05. It is 2025-03-26 without audio, batches and three members."""

    def without_audio_or_batches(shape):
        if "anyOf" in shape:
            shape["anyOf"] = [
                choice
                for choice in shape["anyOf"]
                if choice.get("$ref") != "#/definitions/AudioContent" and choice.get("type") != "array"
            ]
        return shape

    first = json.loads(json.dumps(second), object_hook=without_audio_or_batches)
    types = first["definitions"]
    for name in ("AudioContent", "JSONRPCBatchRequest", "JSONRPCBatchResponse", "ToolAnnotations"):
        del types[name]
    del types["ProgressNotification"]["properties"]["params"]["properties"]["message"]
    del types["ServerCapabilities"]["properties"]["completions"]
    del types["Tool"]["properties"]["annotations"]
    return first


@functools.cache
def validator(revision, definition):
    """A validator for one named type: `validator("2025-06-18", "CallToolResult").validate(result)`."""
    schema = official_schema(revision)
    section = "$defs" if "$defs" in schema else "definitions"
    if definition not in schema[section]:
        raise KeyError(f"{revision} has no type {definition}")
    return jsonschema.validators.validator_for(schema)({**schema, "$ref": f"#/{section}/{definition}"})
