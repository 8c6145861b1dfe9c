"""The examples of docs/library.md, each run as a program of its own."""

import re
import sys

import pytest

from tests.support.peers import server_command
from tests.support.processes import run
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

PROGRAM, FIXTURE = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.DOTALL)


def test_the_examples_run_and_the_gateway_prints_nothing(start_peer, tmp_path):
    environment = {"SERVER_URL": start_peer("legacy").url}
    done = run([sys.executable, "-c", PROGRAM], env=environment)
    assert ("text='hello'" in done.stdout, len(done.stdout.splitlines()), done.stderr) == (True, 1, "")

    (tmp_path / "test_example.py").write_text(FIXTURE)
    assert (
        "1 passed" in run([sys.executable, "-m", "pytest", "--asyncio-mode=auto"], env=environment, cwd=tmp_path).stdout
    )


def test_a_command_is_served_and_its_calls_reach_the_standard_logger():
    program = PROGRAM.replace('upstream=os.environ["SERVER_URL"]', f"command={server_command('legacy')!r}")
    done = run([sys.executable, "-c", f"import logging; logging.basicConfig(level='INFO')\n{program}"])
    assert "text='hello'" in done.stdout
    assert re.search(r"^INFO:gateway:call call_id='\w+' .*name='echo' outcome='ok'", done.stderr, re.MULTILINE)
