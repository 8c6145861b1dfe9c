"""The manual's limits and examples are the real ones."""

import re
from pathlib import Path

import pytest

from gateway.config.limits import LimitSettings
from gateway.config.load import load_settings

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = re.findall(r"```yaml\n(.*?)```", (DOCS / "authentication.md").read_text(), re.DOTALL)


def test_every_limit_is_documented_with_its_default():
    written = dict(re.findall(r"^\| `limits\.(\w+)` \| (.*?) \|", (DOCS / "limits.md").read_text(), re.MULTILINE))
    assert written.keys() == LimitSettings.model_fields.keys()
    numbers = {name: text.replace(",", "") for name, text in written.items() if text[0].isdigit()}
    assert LimitSettings(**numbers).model_dump() == LimitSettings().model_dump()


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_of_authentication_loads(example, tmp_path):
    (file := tmp_path / "gateway.yaml").write_text(example)
    assert list(load_settings({}, {}, file).routes) == ["default"]
