import pytest

from tests.behaviour.auth.issuer import Issuer


@pytest.fixture
async def issuer(rig):
    return await rig.stack.enter_async_context(Issuer(rig.clock))
