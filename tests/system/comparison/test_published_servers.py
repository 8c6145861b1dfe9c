"""The same operations, directly and through the gateway. docs/conformance.md has the expected results."""

import functools
import json
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.clients import LEGACY_CLIENTS, MODERN_CLIENTS, call, request, run_client
from tests.support.gateways import Gateway
from tests.support.peers import PEERS, peer_program
from tests.support.processes import Process, environment
from tests.support.tools import ROOT
from tests.system.comparison.differences import (
    ACROSS_ERAS,
    WITHIN_AN_ERA,
    explain,
    without_client_details,
    without_times,
)
from tests.system.comparison.servers import SERVERS

FRAMEWORKS = ("openai-agents", "pydantic-ai")
COLUMNS = (*LEGACY_CLIENTS, *MODERN_CLIENTS, *FRAMEWORKS)
# The frameworks declare neither elicitation nor sampling by default, so the server does not offer them these.
ASKING_TOOLS = ("trigger-sampling-request", "trigger-elicitation-request")


def documented(server, client):
    lines = (ROOT / "docs" / "conformance.md").read_text().splitlines()
    row = [line for line in lines if line.startswith(f"| {server} |")][-1]
    return dict(zip(COLUMNS, [cell.strip() for cell in row.split("|")[2:-1]], strict=True))[client]


def own_caller(client):
    """All clients share one gateway, and each must get a server's state of its own, as it does directly."""
    return {"Authorization": f"Bearer {client}"}


@pytest.fixture(scope="module", params=SERVERS)
def served(request, tmp_path_factory):
    folder, logs = tmp_path_factory.mktemp("server").resolve(), tmp_path_factory.mktemp("logs")
    server, started = SERVERS[request.param](folder), []
    try:
        if server.service:
            started.append(Process(server.service[0], logs / "service.log"))
            started[-1].wait_listening(server.service[1])
        if server.port:
            started.append(Process(server.command, logs / "server.log", cwd=folder))
            started[-1].wait_listening(server.port)
        target = ["--upstream", server.address] if server.port else ["--", *server.command]
        started.append(gateway := Gateway(target, logs / "gateway.log"))
        gateway.wait_listening(gateway.port)
        direct = functools.cache(lambda client: transcript(client, server, server.address))
        yield SimpleNamespace(name=request.param, server=server, url=gateway.url, direct=direct)
    finally:
        for process in reversed(started):
            process.stop()


def transcript(client, server, address):
    steps = [request("tools/list"), *server.steps, call("no_such_tool")]
    capabilities = ("elicitation", "sampling")
    return run_client(
        client, address, *steps, capabilities=capabilities, answers=server.answers, headers=own_caller(client)
    )


@pytest.mark.parametrize("client", [*LEGACY_CLIENTS, *MODERN_CLIENTS])
def test_an_official_client(served, client):
    if documented(served.name, client) == "gateway only":
        with pytest.raises(AssertionError, match=served.server.direct_failure):
            served.direct(client)
        assert served.server.proof in json.dumps(transcript(client, served.server, served.url).outcomes)
        return
    # A modern client cannot reach a legacy server directly, so the legacy client of its language stands in.
    crosses_eras = client in MODERN_CLIENTS and not served.server.speaks_modern
    direct = without_client_details(served.direct(client.replace("2", "1") if crosses_eras else client))
    through = without_client_details(transcript(client, served.server, served.url))

    assert served.server.proof in json.dumps(direct)
    needed = explain(direct, through, ACROSS_ERAS if crosses_eras else WITHIN_AN_ERA)
    assert (", ".join(needed) or "same") == documented(served.name, client)


@pytest.fixture(scope="module")
def run_agent():
    """One process for all runs, because the frameworks are slow to import."""
    command = [peer_program("agents"), PEERS / "agent_client.py"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment()
    ) as agents:

        def run(**settings):
            print(json.dumps(settings), file=agents.stdin, flush=True)
            return json.loads(agents.stdout.readline())

        yield run
        agents.kill()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_what_an_agents_model_is_shown(served, framework, run_agent):
    calls = [step["params"] for step in served.server.steps if step["method"] == "tools/call"]
    calls = [call for call in calls if call["name"] not in ASKING_TOOLS]
    direct, through = (
        without_times(run_agent(framework=framework, address=address, headers=own_caller(framework), calls=calls))
        for address in (served.server.address, served.url)
    )

    assert len(through["results"]) == len(calls), through
    if documented(served.name, framework) == "gateway only":
        assert served.server.direct_failure in direct["failed"]
        assert served.server.proof in json.dumps(through)
    else:
        assert (through, documented(served.name, framework)) == (direct, "same")
