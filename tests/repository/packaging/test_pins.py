"""The pinned files agree with pyproject.toml and with each other, and name no registry."""

import json
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.peers import NODE_PEERS
from tests.support.tools import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
RUNTIME = PYPROJECT["project"]["dependencies"]
EXTRAS = [line for extra in PYPROJECT["project"]["optional-dependencies"].values() for line in extra]
DECLARED = {
    "runtime": RUNTIME,
    "extras": [*RUNTIME, *EXTRAS],
    "dev": [*RUNTIME, *EXTRAS, *PYPROJECT["dependency-groups"]["dev"]],
    "lowest": [*RUNTIME, *EXTRAS, *PYPROJECT["dependency-groups"]["dev"]],
}


def pins(name):
    lines = (ROOT / "requirements" / f"{name}.txt").read_text().splitlines()
    pinned = [Requirement(line) for line in lines if line.strip() and not line.lstrip().startswith("#")]
    return {(canonicalize_name(pin.name), str(pin.specifier).removeprefix("==")) for pin in pinned}


@pytest.mark.parametrize("name", DECLARED)
def test_each_declared_dependency_is_pinned_within_its_range(name):
    pinned = pins(name)
    for wanted in map(Requirement, DECLARED[name]):
        versions = [version for package, version in pinned if package == canonicalize_name(wanted.name)]
        assert versions, f"{wanted} is not in requirements/{name}.txt: run make pins"
        assert all(version in wanted.specifier for version in versions), f"{wanted} is pinned at {versions}"


def test_each_lower_bound_is_a_version_that_ci_runs():
    lowest = {(package, Version(version)) for package, version in pins("lowest")}
    for wanted in map(Requirement, [*RUNTIME, *EXTRAS]):
        [bound] = [Version(each.version) for each in wanted.specifier if each.operator == ">="]
        assert (canonicalize_name(wanted.name), bound) in lowest, f"{wanted}: raise the bound, or run make pins"


def test_the_tests_run_on_the_versions_that_users_get():
    assert pins("runtime") <= pins("extras") <= pins("dev")


def test_no_pinned_file_names_a_registry():
    assert [path.name for path in (ROOT / "requirements").iterdir() if "://" in path.read_text()] == []
    locked = json.loads((NODE_PEERS / "package-lock.json").read_text())["packages"]
    assert [name for name, package in locked.items() if "resolved" in package] == []
