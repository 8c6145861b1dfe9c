"""A call that is running when the gateway is told to stop."""

import asyncio
import signal

import pytest

from tests.support.clients import call, run_client
from tests.support.scripted_clients import until
from tests.support.scripted_server import text

pytestmark = pytest.mark.slow


@pytest.mark.slow
@pytest.mark.parametrize("client", ["py1", "py2"])
async def test_an_sdk_that_lists_tools_after_the_result_still_reports_it(rig, start_gateway, client):
    server = await rig.server()

    @server.tool
    async def pay(turn):
        gateway.send_signal(signal.SIGTERM)
        await until(lambda: '"draining"' in gateway.logs())
        return text("paid")

    gateway = await asyncio.to_thread(start_gateway, "--upstream", server.url)
    assert (await asyncio.to_thread(run_client, client, gateway.url, call("pay"))).texts == ["paid"]
    methods = [item.message.get("method") for item in server.received]
    assert "tools/list" in methods[methods.index("tools/call") :] and server.runs == {"pay": 1}
    assert await asyncio.to_thread(gateway.wait) == 0
