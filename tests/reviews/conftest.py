from tests.apps.conftest import page  # noqa: F401
from tests.cluster.conftest import replicas, start_redis  # noqa: F401
