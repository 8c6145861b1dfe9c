"""Runs the official conformance suite against a URL and reads the results that it saves."""

import json
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

from tests.support.peers import NODE_PEERS, PEERS, node_program, node_script
from tests.support.processes import free_port, run

PACKAGE = NODE_PEERS / "node_modules" / "@modelcontextprotocol" / "conformance"
RESULT_FOLDER = re.compile(r"(server-)?(?P<scenario>.+)-\d{4}-\d\d-\d\dT[\d-]+Z")


@dataclass
class Report:
    exit_status: int
    output: str
    checks: dict[str, list[dict]]  # by scenario

    def with_status(self, status, scenarios=None):
        """{scenario: {check id: message}} of the checks that ended in FAILURE, WARNING, SKIPPED or SUCCESS."""
        found = {
            scenario: {check["id"]: check.get("errorMessage") for check in checks if check["status"] == status}
            for scenario, checks in self.checks.items()
            if scenarios is None or scenario in scenarios
        }
        return {scenario: checks for scenario, checks in found.items() if checks}

    @property
    def passed(self):
        """The scenarios that checked something and failed nothing. As in the suite, a warning is not a failure."""
        return (self.with_status("SUCCESS").keys() | self.with_status("WARNING")) - self.with_status("FAILURE").keys()


def run_requirements(url, revision):
    """Runs every scenario that the revision lists, scored or not."""
    return _run("server", "--url", url, "--requirements", revision)


def run_scenario(url, scenario, revision="2026-07-28"):
    """Runs one scenario at that revision, even one that belongs to an extension, such as "tasks-lifecycle"."""
    return _run("server", "--url", url, "--scenario", scenario, "--spec-version", revision, "--force")


def run_as_client(*selection):
    """Runs client scenarios, each with a gateway of its own."""
    with tempfile.TemporaryDirectory() as locks:
        command = f"{sys.executable} {PEERS / 'conformance_host.py'} {locks}"
        return _run("client", "--command", command, "--timeout", 200_000, *selection)


def required_scenarios(revision):
    return set(_requirements(revision)["server"])


def unscored_scenarios(revision):
    return {entry["scenario"] for entry in _requirements(revision)["not_scored"] if entry["leg"] == "server"}


def start_fixture(start_process, era):
    """Starts the "legacy" or the "modern" fixture server and returns its URL."""
    port = free_port()
    start_process(node_script(f"conformance/{era}_fixture.mjs", port, node=22), port=port)
    return f"http://127.0.0.1:{port}/mcp"


def _requirements(revision):
    return YAML(typ="safe").load(PACKAGE / "requirements" / f"{revision}.yaml")


def _run(*selection):
    with tempfile.TemporaryDirectory() as results:
        command = node_program("conformance", *selection, "--output-dir", results, node=22)
        done = run(command, check=False, timeout=240)
        checks = {
            RESULT_FOLDER.fullmatch(str(path.parent.relative_to(results)))["scenario"]: json.loads(path.read_text())
            for path in Path(results).glob("**/checks.json")
        }
    assert checks, f"the suite ran no scenario\n{done.stdout}\n{done.stderr}"
    return Report(done.returncode, done.stdout + done.stderr, checks)
