import pytest

from tests.system.faults.pairs import Pair


@pytest.fixture
async def pair(rig, request):
    return await Pair.create(rig, *request.param)
