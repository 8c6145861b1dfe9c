"""The console of a real process, in front of a stdio server."""

import urllib.error
import urllib.request

import pytest

TOKEN = "a-long-enough-token"


def test_the_token_comes_from_the_environment_and_stays_out_of_the_log(start_gateway, start_peer):
    peer = start_peer("legacy", "stdio")
    variables = {"MCP_GATEWAY_CONSOLE__TOKEN": TOKEN, "MCP_GATEWAY_LOG__LEVEL": "debug"}
    gateway = start_gateway("--", *peer.command, env=variables)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(token):
        address = f"http://127.0.0.1:{gateway.admin_port}/console"
        with opener.open(
            urllib.request.Request(address, headers={"Authorization": f"Bearer {token}"}), timeout=60
        ) as page:
            return page.read().decode()

    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(f"{TOKEN}-not")
    shown = fetch(TOKEN)
    assert ">stdio</td>" in shown
    assert "--run-log" not in shown
    gateway.stop()  # so that the log is whole
    assert "admin_listening" in gateway.logs()
    assert TOKEN not in gateway.logs()
