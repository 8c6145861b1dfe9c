"""In CI a skipped test is a failure, however it was skipped and whether or not the run is parallel."""

import sys

import pytest

from tests.support.processes import run
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

SKIPPED_MODULE = "import pytest\npytest.importorskip('no_such_module')\n"
SKIPPED_TESTS = """
import pytest
from tests.support.tools import require

def test_needs_a_tool(): require("no-such-tool")

@pytest.mark.skip(reason="marked")
def test_marked(): ...

@pytest.mark.xfail
def test_expected_to_fail(): assert False
"""


@pytest.mark.parametrize(
    ("ci", "options", "status", "summary"),
    [
        ("", [], 0, "3 skipped, 1 xfailed"),
        ("true", [], 1, "1 failed, 1 xfailed, 2 errors"),
        ("true", ["--numprocesses", "1"], 1, "1 failed, 1 xfailed, 2 errors"),
    ],
    ids=["elsewhere", "ci", "ci-parallel"],
)
def test_a_skip_fails_the_run_only_in_ci(ci, options, status, summary, tmp_path):
    (tmp_path / "test_module.py").write_text(SKIPPED_MODULE)
    (tmp_path / "test_functions.py").write_text(SKIPPED_TESTS)
    command = [sys.executable, "-m", "pytest", "-ra", "-p", "tests.conftest", "--continue-on-collection-errors"]

    done = run([*command, *options], env={"CI": ci, "PYTHONPATH": str(ROOT)}, cwd=tmp_path, check=False)

    assert done.returncode == status, done.stdout
    assert summary in done.stdout.splitlines()[-1]
    assert "no-such-tool is missing: install no-such-tool" in done.stdout
