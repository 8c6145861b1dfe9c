"""What the chart says after an installation."""

import json

import pytest

from tests.system.deploy.helm import CHART

ANONYMOUS, REPLICAS = "Clients with no credentials", "Each replica has its own sessions"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, [ANONYMOUS]),
        ({"replicaCount": 2, "valkey": {"enabled": True}}, [ANONYMOUS, REPLICAS]),
        ({"replicaCount": 2, "valkey": {"enabled": True}, "config": {"sessions": {"state": "handles"}}}, []),
    ],
    ids=len,
)
def test_the_notes_warn_where_the_defaults_cannot_keep_state(helm, values, expected):
    values = values | {"upstream": {"url": "http://server.example/mcp"}}
    notes = helm("install", "mcp", CHART, "--dry-run=client", "--values=-", stdin=json.dumps(values)).stdout
    assert [warning for warning in (ANONYMOUS, REPLICAS) if warning in notes] == expected
