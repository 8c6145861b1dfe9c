import pytest


@pytest.fixture
def path(tmp_path):
    """Of the recording."""
    return tmp_path / "calls.jsonl"


@pytest.fixture
def baseline(tmp_path):
    return tmp_path / "baseline.yaml"
