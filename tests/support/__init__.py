"""The test harness.

| Module | Gives |
|---|---|
| `tools` | `require("redis-server")`: a program's path, or a skip that says what to install |
| `processes` | `free_port()` and `Process` |
| `gateways` | `Gateway`, which the `start_gateway` fixture returns, and `gateway_command()` |
| `peers` | Servers on the official SDKs: `Peer`, which the `start_peer` fixture returns, and their commands |
| `clients` | `run_client()`, which drives the official clients |
| `schemas` | The official JSON Schema of each revision |

The fixtures are in tests/conftest.py. A whole test reads:

    def test_a_question_crosses(start_peer, start_gateway):
        peer = start_peer("legacy", "http")
        gateway = start_gateway(*peer.target)
        seen = run_client("py2", gateway.url, call("ask", label="deploy"), answers={"answer": "yes"})
        assert seen.texts == ["deploy: yes"]
        assert peer.runs() == {"deploy": 1}
"""
