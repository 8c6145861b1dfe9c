import asyncio

import pytest
import uvloop

from tests.support.processes import PATIENCE_SECONDS
from tests.system.transports.raw import Bench


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def on_loop(request, tmp_path):
    """`@on_loop` runs `async def scenario(bench)` at once. An error in one of the loop's callbacks fails it."""

    async def guarded(scenario):
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        async with Bench(tmp_path) as bench, asyncio.timeout(PATIENCE_SECONDS):
            await scenario(bench)
        assert not errors

    def run(scenario):
        with asyncio.Runner(loop_factory=request.param) as runner:
            runner.run(guarded(scenario))

    return run
