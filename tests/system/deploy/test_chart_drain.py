"""A pod is not killed while its drain may still wait."""

import pytest

from tests.system.deploy.helm import config_text, load_yaml


@pytest.mark.parametrize(
    ("values", "seconds", "waits"),
    [
        ({}, 75, False),
        ({"valkey": {"enabled": True}}, 675, True),
        ({"store": {"url": "redis+sentinel://a,b/main"}, "drain": {"answers": 60}}, 135, True),
        ({"valkey": {"enabled": True}, "drain": {"answers": 0}}, 75, False),
    ],
)
def test_the_pod_gets_time_for_answers_only_if_the_gateway_waits_for_them(helm, values, seconds, waits):
    objects = helm.render(upstream={"url": "http://orders:8000/mcp"}, **values)
    assert objects["Deployment"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == seconds
    assert load_yaml(config_text(objects))["drain"]["wait_for_answers"] is waits
