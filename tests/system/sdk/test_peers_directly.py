"""The peers with no gateway between them. A failure here is the rig's or an SDK's, not the gateway's."""

import pytest

from tests.support.clients import call, run_client
from tests.system.sdk.tour import take_tour


@pytest.mark.parametrize(
    ("client", "era", "transport"),
    [
        ("py1", "legacy", "stdio"),
        ("py1", "legacy", "sse"),
        ("ts1", "legacy", "http"),
        ("py1", "dual", "http"),
        ("py2", "modern", "http"),
        ("ts2", "modern", "stdio"),
        ("ts2", "dual", "http"),
    ],
)
def test_a_client_tours_a_server_of_its_own_era(client, era, transport, start_peer):
    peer = start_peer(era, transport)
    take_tour(client, peer.address, peer)


@pytest.mark.parametrize("transport", ["http", "stdio"])
def test_the_modern_server_refuses_a_legacy_client(transport, start_peer):
    with pytest.raises(AssertionError, match="Unsupported protocol version"):
        run_client("py1", start_peer("modern", transport).address)


def test_the_legacy_server_refuses_a_modern_client(start_peer):
    seen = run_client("py2", start_peer("legacy").address, call("echo", text="hello"))
    assert "Missing session ID" in seen.outcomes[0]["error"]["message"]
