"""The official suite's unscored `tasks-*` scenarios, through the gateway, against a legacy server with core tasks."""

from tests.system.conformance.suite import run_requirements, start_fixture, unscored_scenarios

# docs/tasks.md gives the reasons.
FAILING_CHECKS = {"tasks-required-task-error": {"sep-2663-server-returns-missing-capability-when-required"}}
SKIPS_ITSELF = {"tasks-status-notifications"}


def test_the_tasks_scenarios(start_process, start_gateway):
    gateway = start_gateway("--upstream", start_fixture(start_process, "tasks"))
    scenarios = {name for name in unscored_scenarios("2026-07-28") if name.startswith("tasks-")}

    # One run of everything is quicker than ten of a scenario each. The others lack their tools here.
    report = run_requirements(gateway.url, "2026-07-28")

    passed = report.passed & scenarios
    failures, skipped, warnings = (report.with_status(word, scenarios) for word in ("FAILURE", "SKIPPED", "WARNING"))
    print(f"{len(passed)} of {len(scenarios)} passed", failures, skipped, warnings, sep="\n")
    assert {scenario: set(checks) for scenario, checks in failures.items()} == FAILING_CHECKS
    assert (skipped.keys(), warnings) == (SKIPS_ITSELF, {})
    assert passed == scenarios - FAILING_CHECKS.keys() - SKIPS_ITSELF
    assert len(scenarios) == 10
