"""The official suite as a client of one era, the gateway with its default settings, and a fixture of the other era."""

import pytest

from tests.system.conformance.suite import required_scenarios, run_requirements, start_fixture, unscored_scenarios

# The suite runs these without scoring them. They pass, so they are held to that.
ALSO_PASSING = {
    "2026-07-28": {"http-custom-header-server-validation", "http-header-validation", "json-schema-2020-12"},
    "2025-11-25": {"json-schema-2020-12", "server-session-lifecycle"},
}


@pytest.mark.parametrize(
    ("revision", "fixture_era", "required_count", "accepted_warnings"),
    [
        # That scenario answers a question which was never asked. docs/conformance.md says why the gateway asks anyway.
        ("2026-07-28", "legacy", 37, {"input-required-result-ignore-extra-params"}),
        ("2025-11-25", "modern", 30, set()),
    ],
    ids=["2026-07-28", "2025-11-25"],
)
def test_every_required_scenario_passes(
    revision, fixture_era, required_count, accepted_warnings, start_process, start_gateway
):
    gateway = start_gateway("--upstream", start_fixture(start_process, fixture_era))

    report = run_requirements(gateway.url, revision)

    required = required_scenarios(revision)
    print(report.output)
    print(f"{revision}: {len(report.passed & required)} of {len(required)} required scenarios passed")
    print("Unscored and passed:", sorted(report.passed & unscored_scenarios(revision)))
    assert report.with_status("FAILURE", required) == {}
    assert len(report.passed & required) == len(required) == required_count
    assert report.with_status("SKIPPED", required) == {}
    assert report.with_status("WARNING", required).keys() == accepted_warnings
    assert report.exit_status == 0
    assert ALSO_PASSING[revision] <= report.passed
