import pytest

from tests.system.hosts.network import only_loopback


@pytest.fixture(scope="module", autouse=True)
def _offline():
    with only_loopback():
        yield
