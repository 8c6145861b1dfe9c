"""The manual's examples of authentication load."""

import re

import pytest

from gateway.config.load import load_settings
from tests.support.tools import ROOT

# The issuers' recipes are parts of a file, and test_issuers.py runs them.
PAGE = (ROOT / "docs" / "authentication.md").read_text().partition("## Token issuers")[0]
EXAMPLES = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_of_authentication_loads(example, tmp_path):
    (file := tmp_path / "gateway.yaml").write_text(example)
    assert list(load_settings({}, {}, file).routes) == ["default"]
