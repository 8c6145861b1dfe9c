import pytest
from structlog.testing import capture_logs


@pytest.fixture
def logged():
    with capture_logs() as lines:
        yield lines
