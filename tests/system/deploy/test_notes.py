"""What the chart says after an installation."""

import json

import pytest

from tests.system.deploy.helm import CHART

ASSUMED, NONE, SPLIT = "set serverKeepsState=false", "set serverKeepsState=true", "the state is split"
REPLICAS = {"replicaCount": 2, "valkey": {"enabled": True}}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (REPLICAS, [ASSUMED]),
        ({"serverKeepsState": False}, [NONE]),
        (REPLICAS | {"config": {"sessions": {"state": "shared"}}}, [SPLIT]),
    ],
    ids=["default", "no state", "shared"],
)
def test_the_notes_explain_what_is_assumed_of_the_servers_state(helm, values, expected):
    values = values | {"upstream": {"url": "http://server.example/mcp"}}
    output = helm("install", "mcp", CHART, "--dry-run=client", "--values=-", stdin=json.dumps(values)).stdout
    assert [note for note in (ASSUMED, NONE, SPLIT) if note in output] == expected
    assert ("state: none" in output) == (expected == [NONE])
