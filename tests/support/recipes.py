"""The recipes of docs/authentication.md, as configuration files."""

import re

from tests.support.tools import ROOT


def issuer_recipe(heading, folder, replacements):
    """Writes the recipe under `heading` with each key of `replacements` replaced, and returns the file."""
    page = (ROOT / "docs" / "authentication.md").read_text()
    recipe = re.search(rf"^### {heading}\n\n```yaml\n(.*?)```", page, re.DOTALL | re.MULTILINE)[1]
    for old, new in replacements.items():
        assert old in recipe
        recipe = recipe.replace(old, str(new))
    (file := folder / "gateway.yaml").write_text(recipe)
    return file


def rule_requiring(scope, tool, folder):
    (file := folder / "rules.yaml").write_text(
        f"version: 1\nrules:\n  - {{match: {{tool: {tool}}}, scopes: [{scope}]}}\n"
    )
    return file
