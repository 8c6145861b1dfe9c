"""The official suite as a server and its issuer, and the gateway as their client."""

from tests.system.conformance.suite import run_as_client

# The gateway makes no DPoP proofs. Neither does the official Python client.
NOT_SUPPORTED = {"auth/dpop", "auth/dpop-nonce"}
# These are about a host that loads skills, which this host does not.
FOR_HOSTS = "sep-2640-"


def test_every_client_scenario_passes_except_those_of_dpop():
    report = run_as_client("--suite", "all")
    # This one measures a pause, which it cannot do while the others run beside it.
    report.checks |= run_as_client("--scenario", "sse-retry").checks

    print(report.output)
    supported = {name for name in report.checks.keys() - NOT_SUPPORTED if not name.startswith(FOR_HOSTS)}
    assert report.with_status("FAILURE", supported) == {}
    assert report.with_status("WARNING", supported) == {}
    assert report.passed == supported
    assert len(supported) == 42
