import random

import pytest


@pytest.fixture(params=range(3), ids="seed{}".format)
def rng(request):
    return random.Random(request.param)
