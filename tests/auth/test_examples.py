"""The manual's examples of authentication load."""

import re
from pathlib import Path

import pytest

from gateway.config.load import load_settings

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = re.findall(r"```yaml\n(.*?)```", (DOCS / "authentication.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_of_authentication_loads(example, tmp_path):
    (file := tmp_path / "gateway.yaml").write_text(example)
    assert list(load_settings({}, {}, file).routes) == ["default"]
