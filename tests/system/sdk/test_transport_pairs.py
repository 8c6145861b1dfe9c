"""Every client transport, with every server transport, in each era that has it, completes an elicitation."""

import pytest

from tests.support.clients import call, run_client
from tests.support.gateways import gateway_command

PYTHON_CLIENTS = ["py1-http", "py1-stdio", "py1-sse", "py2-http", "py2-stdio"]
SERVERS = ["legacy-http", "legacy-stdio", "legacy-sse", "modern-http", "modern-stdio"]
PAIRS = [
    *((client, server) for client in PYTHON_CLIENTS for server in SERVERS),
    # The TypeScript clients are stricter. test_across_eras.py has them on Streamable HTTP.
    ("ts1-stdio", "modern-http"),
    ("ts1-sse", "modern-http"),
    ("ts2-stdio", "legacy-http"),
]


@pytest.mark.parametrize(("client_side", "server_side"), PAIRS)
def test_two_rounds_of_elicitation(client_side, server_side, start_peer, start_gateway):
    client, transport = client_side.split("-")
    peer = start_peer(*server_side.split("-"))
    if transport == "stdio":
        address = gateway_command("stdio", *peer.target)
    else:
        gateway = start_gateway(*peer.target)
        address = gateway.sse_url if transport == "sse" else gateway.url

    seen = run_client(client, address, call("two_rounds", label="deploy"), answers={"first": "1st", "second": "2nd"})

    assert seen.texts == ["deploy: 1st, 2nd"]
    assert [question["message"] for question in seen.asked("elicitation/create")] == [
        "First question for deploy",
        "Second question for deploy, after 1st",
    ]
    assert peer.runs("started") == peer.runs("finished") == {"deploy": 1}
