"""The real gateway as a process."""

import json
import signal
import sys
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import PATIENCE_SECONDS, Process, free_port, wait_until

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def gateway_command(*args):
    """The command line of `mcp-era-gateway ARGS`, from this checkout."""
    return [sys.executable, "-m", "gateway", *map(str, args)]


class Gateway(Process):
    """`mcp-era-gateway serve ARGS` on two free loopback ports.

    Give `port` to restart a gateway where another was, and `program` to run another installation.
    """

    # SIGTERM would wait for the calls that a test left parked.
    stop_signal = signal.SIGINT

    def __init__(self, args, log_path, *, port=None, admin_port=None, program=None, **options):
        self.port = port or free_port()
        self.admin_port = admin_port or free_port()
        self.base_url = f"http://127.0.0.1:{self.port}"
        self.url = f"{self.base_url}/mcp"
        self.sse_url = f"{self.base_url}/sse"
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        listeners = ["--listen", f"127.0.0.1:{self.port}", "--admin-listen", f"127.0.0.1:{self.admin_port}"]
        super().__init__([*(program or gateway_command()), "serve", *listeners, *args], log_path, **options)

    def log_records(self):
        """The complete JSON log lines so far, parsed."""
        lines = self.logs().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")]

    def logged(self, event):
        """The lines of an event, once there is one. A thread writes the log, a moment after the response."""
        return wait_until(
            lambda: [line for line in self.log_records() if line["event"] == event], f"{event} in the log"
        )

    def metrics(self):
        """The text of /metrics."""
        with _direct.open(f"{self.admin_url}/metrics", timeout=PATIENCE_SECONDS) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples called `name` that have these labels; 0 when there are none."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.metrics())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
