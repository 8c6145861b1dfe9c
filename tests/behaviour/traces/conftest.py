import os

import pytest

from tests.behaviour.traces.collector import Collector


@pytest.fixture(autouse=True)
def own_otel_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector
