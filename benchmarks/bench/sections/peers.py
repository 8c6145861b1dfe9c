"""Other proxies, from their packages, carrying the same small call to the same legacy server."""

import json
import re

from benchmarks.bench.report import Section
from benchmarks.bench.sections.calls import contender, row
from benchmarks.bench.stage import CannotRun, Stage, find_tool
from benchmarks.bench.turns import IN_FLIGHT, alternate
from tests.support.processes import free_port
from tests.support.tools import ROOT

_BENCH = ROOT / "benchmarks" / "bench"
_NODE_MODULES = _BENCH / "node" / "node_modules"


def _installed(path):
    if not path.exists():
        raise CannotRun(f"{path.relative_to(ROOT)} is missing: `make bench` installs it")
    return path


def _fastmcp(stage, backend):
    python, port = _installed(ROOT / ".peers" / "fastmcp" / "bin" / "python"), free_port()
    env = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_TELEMETRY_MODE": "off", "FASTMCP_HOME": str(stage.folder)}
    version = re.search(r"fastmcp==(\S+)", (ROOT / "requirements" / "peer-fastmcp.in").read_text())[1]
    command = [python, "-m", "benchmarks.bench.programs.fastmcp_proxy", port, backend.url]
    return f"FastMCP {version}", stage.start(command, port, env)


def _mcp_proxy(stage, backend):
    """mcp-proxy fronts only stdio servers, so mcp-remote takes it to the HTTP one. Both processes count."""
    node, port = find_tool("node", "Node.js 22"), free_port()
    proxy, remote = (_installed(_NODE_MODULES / ".bin" / name) for name in ("mcp-proxy", "mcp-remote"))
    versions = json.loads((_BENCH / "node" / "package.json").read_text())["dependencies"]
    command = [node, proxy, "--host", "127.0.0.1", "--port", port, "--server", "stream", "--"]
    command += [node, remote, backend.url, "--allow-http", "--transport", "http-only", "--silent"]
    name = " with ".join(f"{package} {version}" for package, version in versions.items())
    return name, stage.start(command, port, {"MCP_REMOTE_CONFIG_DIR": str(stage.folder)})


async def peers(options):
    section = Section(f"Other proxies: small calls, {IN_FLIGHT} in flight")
    with Stage(options) as stage:
        backend = stage.backend("legacy")
        node_proxy = _mcp_proxy(stage, backend)
        proxies = [("gateway", stage.gateway("--upstream", backend.url)), node_proxy, _fastmcp(stage, backend)]
        direct = contender("direct", "legacy", backend, measured=False)
        relay = contender("relay", "legacy", stage.relay(backend))
        cases = [
            (f"{era} to legacy", contender(name, era, server))
            for era in ("legacy", "modern")
            for name, server in proxies
        ]
        anonymous = {"MCP_GATEWAY_SESSIONS__ANONYMOUS": "isolated"}
        strangers = stage.gateway("--upstream", backend.url, env=anonymous)
        cases.append(("modern to legacy", contender("gateway, with a new session for each call", "modern", strangers)))
        no_state = stage.gateway("--upstream", backend.url, "--session-state", "none", env=anonymous)
        cases.append(("modern to legacy", contender("gateway, anonymous with no state", "modern", no_state)))
        for _, one in cases:
            if one.processes == [node_proxy[1]]:
                # Node compiles hot code only after thousands of calls.
                one.warm_up_turns = 5
        everyone = [direct, relay, *(one for _, one in cases)]
        await alternate(everyone, min(options.turns, 3), options.calls, options.calls // 10 + 1)
        cases = [("legacy to legacy", direct), ("legacy to legacy", relay), *cases]
        section.rows = [row(case, one, relay, direct) for case, one in cases]
    return section
