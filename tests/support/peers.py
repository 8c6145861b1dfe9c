"""Commands for the servers that tests put behind the gateway. `make peers` installs them.

Each function skips the test when its peer is not installed. tests/peers/README.md lists the tools of the
"legacy", "modern" and "dual" servers.
"""

import json
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.processes import Process
from tests.support.tools import ROOT, require_node

PEERS = ROOT / "tests" / "peers"
NODE_PEERS = PEERS / "node"


def peer_program(environment, program="python"):
    """A program in one of the environments under .peers: "mcp1" (mcp 1.x) or "cao"."""
    folder = ROOT / ".peers" / environment
    if not (folder / ".installed").exists():
        pytest.skip(f"the {environment} peer is missing: run make peers")
    return str(folder / "bin" / program)


def node_script(path, *args, node=20):
    """The command that runs a script under tests/peers/node, where the TypeScript SDKs can be imported."""
    program = require_node(node)
    if not (NODE_PEERS / "node_modules" / ".installed").exists():
        pytest.skip("the Node.js peers are missing: install npm, then run make peers")
    return [program, str(NODE_PEERS / path), *map(str, args)]


def node_program(name, *args, node=20):
    """The command of an npm package's program, such as "mcp-server-memory"."""
    return node_script(f"node_modules/.bin/{name}", *args, node=node)


def npm_program(environment, name):
    """The command of a program in one of the npm folders under .peers: "hosts" or "compiled"."""
    folder = ROOT / ".peers" / environment
    if not (folder / ".installed").exists():
        pytest.skip(f"the {environment} peers are missing: install npm, then run make peers")
    return [require_node(22), str(folder / "node_modules" / ".bin" / name)]


def server_command(era, *options):
    """One of the project's own servers: "legacy" (mcp 1.x), "modern" (mcp 2.x, one era) or "dual" (mcp 2.x, both).

    It speaks stdio unless the options say otherwise; `--help` lists them.
    """
    if era == "legacy":
        return [peer_program("mcp1"), str(PEERS / "legacy_server.py"), *map(str, options)]
    era_options = {"modern": [], "dual": ["--dual"]}[era]
    return [sys.executable, str(PEERS / "modern_server.py"), *era_options, *map(str, options)]


# These run on stdio only: their HTTP modes listen on every interface.


def everything_command():
    return node_program("mcp-server-everything", "stdio")


def filesystem_command(*folders):
    return node_program("mcp-server-filesystem", *folders)


def memory_command():
    """Set MEMORY_FILE_PATH, or the server keeps its graph inside node_modules."""
    return node_program("mcp-server-memory")


def vanillajs_command():
    return node_program("mcp-server-basic-vanillajs", "--stdio")


def cao_command():
    """Set CAO_MCP_APPS_ENABLED=true for its App tools, and HOME to a temporary folder, because it writes there."""
    offline = ["FASTMCP_CHECK_FOR_UPDATES=off", "FASTMCP_SHOW_SERVER_BANNER=false"]
    return ["env", *offline, peer_program("cao", "cao-mcp-server")]


def inspector_command(*args):
    return node_program("mcp-inspector", *args, node=22)


@dataclass
class Peer:
    """A server from the `start_peer` fixture. On stdio nothing runs yet, so `url`, `port` and `process` are None."""

    command: list[str]
    run_log: Path
    url: str | None = None
    port: int | None = None
    process: Process | None = None

    @property
    def address(self):
        """What `run_client` takes to reach this server directly."""
        return self.url or self.command

    @property
    def target(self):
        """The gateway's TARGET arguments for this server. They go last."""
        return ["--upstream", self.url] if self.url else ["--", *self.command]

    def runs(self, stage="started"):
        """How often a call with each label has "started" or "finished", over all of the server's processes."""
        entries = map(json.loads, self.run_log.read_text().splitlines())
        return Counter(entry["label"] for entry in entries if entry["stage"] == stage)
