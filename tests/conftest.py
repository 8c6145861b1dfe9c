"""Fixtures that start real processes, and the rule that CI skips nothing. tests/support/__init__.py is the guide."""

import gc
import itertools
import os
import shlex
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support", "tests.system.sdk.tour")

from gateway.core.log import log  # noqa: E402
from tests.support.gateways import Gateway  # noqa: E402
from tests.support.peers import Peer, server_command  # noqa: E402
from tests.support.processes import Process, free_port, heed_interrupts  # noqa: E402
from tests.support.rig import Rig  # noqa: E402

LOG_TAIL_CHARACTERS = 8000


def pytest_configure(config):
    heed_interrupts()
    config.addinivalue_line("markers", "slow: `make quick` leaves it out")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("hypothesis") or {"processes", "page"} & {*item.fixturenames}:
            item.add_marker("slow")


def pytest_collection_finish():
    # Otherwise every full collection walks all the tests and the SDKs that they import, for up to a second.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def scratch_home():
    """Keeps the sockets, tokens and backups of tests out of the developer's own. Other tools still find their files."""
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:  # a socket's path must be short
        for entry in Path.home().glob("*"):
            if entry.name != ".mcp-era-gateway":
                Path(home, entry.name).symlink_to(entry)
        patch.setenv("HOME", home)
        yield


@pytest.fixture(autouse=True)
def no_own_log():
    """A command that ran in this process has set up the gateway's own log, which would take later tests' lines."""
    log.writer = None


@pytest.fixture
async def rig():
    async with Rig() as rig:
        yield rig


@pytest.fixture
def processes(request):
    """The test's processes. They are stopped in reverse order, and a failure shows the end of their output."""
    started = request.node.stash.setdefault(_PROCESSES, [])
    yield started
    for process in reversed(started):
        process.stop()


@pytest.fixture
def new_log_path(tmp_path_factory):
    # Not in tmp_path, which stays the test's own.
    folder, numbers = tmp_path_factory.mktemp("logs"), itertools.count(1)
    return lambda: folder / f"{next(numbers)}.log"


@pytest.fixture
def start_process(processes, new_log_path):
    """`start_process(command, port=None, env=None, cwd=None)` returns a `Process`, once it listens on `port`."""

    def start(command, *, port=None, **options):
        process = Process(command, new_log_path(), **options)
        processes.append(process)
        if port:
            process.wait_listening(port)
        return process

    return start


@pytest.fixture
def start_gateway(processes, new_log_path):
    """`start_gateway(*serve_args, env=None, cwd=None, port=None)` returns a `Gateway` that listens."""

    def start(*args, **options):
        gateway = Gateway(args, new_log_path(), **options)
        processes.append(gateway)
        gateway.wait_listening(gateway.port, gateway.admin_port)
        return gateway

    return start


@pytest.fixture
def start_peer(start_process, new_log_path):
    """`start_peer(era, transport="http", *options, port=None)` returns a `Peer`.

    The era is "legacy", "modern" or "dual"; the transport "http", "stdio" or, for "legacy", "sse".
    On HTTP the legacy server takes the options --json, --stateless and --event-store.
    """

    def start(era, transport="http", *options, port=None):
        run_log = new_log_path()
        run_log.touch()
        command = server_command(era, "--transport", transport, "--run-log", run_log, *options)
        if transport == "stdio":
            return Peer(command, run_log)
        port = port or free_port()
        process = start_process([*command, "--port", port], port=port)
        url = f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}"
        return Peer(process.command, run_log, url, port, process)

    return start


_PROCESSES = pytest.StashKey[list[Process]]()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = _fail_skip_in_ci((yield))
    if report.failed:
        for process in item.stash.get(_PROCESSES, []):
            output = f"$ {shlex.join(process.command)}\n{process.logs()[-LOG_TAIL_CHARACTERS:]}"
            report.sections.append((f"Output of process {process.pid}", output))
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))


def _fail_skip_in_ci(report):
    """Rewrites the report where it is made, so the failure reaches the controller of a parallel run too."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"CI=true allows no skipped test. {reason}"
    return report
