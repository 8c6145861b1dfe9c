import pytest

from tests.pods.disk import build_disk
from tests.pods.machine import running_machine
from tests.pods.node import Node


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    kernel, disk = build_disk(tmp_path_factory.mktemp("pods"))
    try:
        with running_machine(kernel, disk) as machine:
            yield Node.start(machine)
    finally:
        disk.unlink()
