"""`--log-wire`, as a process."""

import json

import pytest

from tests.behaviour.bridging.helpers import LEGACY, stocked
from tests.system.migration.helpers import cli

pytestmark = pytest.mark.slow


def directions(done):
    lines = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")]
    return {line["direction"] for line in lines if line["event"] == "wire"}


async def test_call_shows_its_side_although_it_is_otherwise_quiet(rig):
    done = await cli("call", "where", "--log-wire", "--upstream", (await stocked(rig)).url)
    assert directions(done) == {"to_server", "from_server"}


async def test_stdio_shows_both_sides_on_standard_error_only(rig):
    params = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params})
    done = await cli("stdio", "--log-wire", "--upstream", (await stocked(rig)).url, stdin=line + "\n")
    assert directions(done) == {"from_client", "to_server", "from_server", "to_client"}
    assert json.loads(done.stdout)["id"] == 1
