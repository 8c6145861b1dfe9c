"""The manual's examples of authentication load."""

import re

import pytest

from gateway.config.load import load_settings
from tests.support.tools import ROOT

DOCS = ROOT / "docs"
EXAMPLES = re.findall(r"```yaml\n(.*?)```", (DOCS / "authentication.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_of_authentication_loads(example, tmp_path):
    (file := tmp_path / "gateway.yaml").write_text(example)
    assert list(load_settings({}, {}, file).routes) == ["default"]
