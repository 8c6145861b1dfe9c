"""The specification's own JSON Schema of each revision. The files are not part of this repository."""

import functools
import json
import os
from pathlib import Path

import jsonschema
import pytest

from tests.support.tools import ROOT

REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28")


def schema_folder():
    """The folder that holds REVISION.json for each revision. Skips the test when there is none."""
    folder = Path(os.environ.get("MCP_SCHEMA_DIR") or ROOT.parent / "shared" / "mcp-schema")
    if not all((folder / f"{revision}.json").is_file() for revision in REVISIONS):
        pytest.skip(
            "the official MCP schemas are missing: save schema/REVISION/schema.json of the specification's "
            "repository as REVISION.json in one folder, for each revision, and set MCP_SCHEMA_DIR to that folder"
        )
    return folder


@functools.cache
def official_schema(revision):
    return json.loads((schema_folder() / f"{revision}.json").read_text())


@functools.cache
def validator(revision, definition):
    """A validator for one named type: `validator("2025-06-18", "CallToolResult").validate(result)`."""
    schema = official_schema(revision)
    section = "$defs" if "$defs" in schema else "definitions"
    if definition not in schema[section]:
        raise KeyError(f"{revision} has no type {definition}")
    return jsonschema.validators.validator_for(schema)({**schema, "$ref": f"#/{section}/{definition}"})
