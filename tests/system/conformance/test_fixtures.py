"""Each fixture serves its own era and refuses the other, so whatever the suite passes is the gateway's work."""

import pytest

from tests.support.clients import call, run_client
from tests.system.conformance.suite import run_scenario, start_fixture


@pytest.mark.parametrize(
    ("era", "own_client", "other_client", "refusal"),
    [
        ("legacy", "ts1", "ts2", "2026-07-28"),
        ("modern", "ts2", "ts1", "Unsupported protocol version"),
    ],
)
def test_a_fixture_serves_one_era(era, own_client, other_client, refusal, start_process):
    url = start_fixture(start_process, era)
    assert run_client(own_client, url, call("test_simple_text")).texts == ["Plain text."]
    with pytest.raises(AssertionError, match=refusal):
        run_client(other_client, url, call("test_simple_text"))


@pytest.mark.parametrize(
    ("era", "own_revision", "other_revision"),
    [("legacy", "2025-11-25", "2026-07-28"), ("modern", "2026-07-28", "2025-11-25")],
)
def test_the_suite_fails_a_fixture_of_the_other_era_without_the_gateway(
    era, own_revision, other_revision, start_process
):
    url = start_fixture(start_process, era)
    assert run_scenario(url, "tools-list", own_revision).passed == {"tools-list"}
    refused = run_scenario(url, "tools-list", other_revision)
    assert (refused.exit_status, refused.passed) == (1, set())
