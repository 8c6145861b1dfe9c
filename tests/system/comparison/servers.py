"""Published servers, and the operations that are run on each. Every list of steps undoes what it stores."""

import json
import sys
from dataclasses import dataclass, field

from tests.support.clients import call, request
from tests.support.peers import (
    PEERS,
    everything_command,
    filesystem_command,
    memory_command,
    node_program,
    npm_program,
    peer_program,
)
from tests.support.processes import free_port

TEXT = 'Zürich "東京" \U0001f600\n\ttab'
OFFLINE = ["FASTMCP_CHECK_FOR_UPDATES=off", "FASTMCP_SHOW_SERVER_BANNER=false"]


@dataclass
class PublishedServer:
    command: list[str]
    steps: list[dict]
    # What the steps' results must hold, so that two equal failures cannot pass for a success.
    proof: str
    # Set for a server that is run once, over HTTP. The others are started on stdio by whoever connects.
    port: int | None = None
    speaks_modern: bool = False
    answers: dict = field(default_factory=dict)
    # What the error says, for a client that works only through the gateway.
    direct_failure: str = "Connection closed"
    # The command and the port of a service that the server needs.
    service: tuple[list[str], int] | None = None

    @property
    def address(self):
        return f"http://127.0.0.1:{self.port}/mcp" if self.port else self.command


def everything(folder):
    steps = [
        request("prompts/list"),
        request("prompts/get", name="args-prompt", arguments={"city": TEXT}),
        request("resources/list"),
        request("resources/templates/list"),
        request("resources/read", uri="demo://resource/static/document/features.md"),
        request("resources/read", uri="demo://nothing"),
        call("echo", message=TEXT),
        call("get-sum", a=0.1, b=0.2),
        call("get-sum", a="one"),
        call("get-tiny-image"),
        call("get-resource-links", count=2),
        call("get-annotated-message", messageType="error", includeImage=True),
        call("get-structured-content", location="Chicago"),
        call("trigger-long-running-operation", duration=0.2, steps=2),
        call("trigger-sampling-request", prompt="Name a river"),
        call("trigger-elicitation-request"),
    ]
    return PublishedServer(everything_command(), steps, "Name: Ada", answers={"name": "Ada", "integer": 7})


def filesystem(folder):
    path = str(folder / "a note.txt")
    steps = [
        call("write_file", path=path, content=TEXT * 5000 + "first"),
        call("edit_file", path=path, edits=[{"oldText": "first", "newText": "second"}]),
        call("read_text_file", path=path),
        call("list_directory", path=str(folder)),
        call("read_text_file", path=str(folder / "missing.txt")),
    ]
    return PublishedServer(filesystem_command(folder), steps, "+\\ttabsecond")


def memory(folder):
    steps = [
        call("create_entities", entities=[{"name": "Ada", "entityType": "person", "observations": [TEXT]}]),
        call("add_observations", observations=[{"entityName": "Ada", "contents": ["counts"]}]),
        call("add_observations", observations=[{"entityName": "Nobody", "contents": ["counts"]}]),
        call("search_nodes", query="counts"),
        call("delete_entities", entityNames=["Ada"]),
        call("read_graph"),
    ]
    return PublishedServer(["env", f"MEMORY_FILE_PATH={folder}/graph", *memory_command()], steps, "addedObservations")


def sequential_thinking(folder):
    thought = {"thought": TEXT, "totalThoughts": 3, "nextThoughtNeeded": True}
    steps = [call("sequentialthinking", thoughtNumber=number, **thought) for number in (1, 2, 3)]
    command = ["env", "DISABLE_THOUGHT_LOGGING=true", *node_program("mcp-server-sequential-thinking")]
    return PublishedServer(command, steps, 'thoughtHistoryLength\\": 3')


def sqlite(folder):
    steps = [
        request("prompts/list"),
        request("prompts/get", name="mcp-demo", arguments={"topic": TEXT}),
        request("resources/list"),
        call("create-table", query="CREATE TABLE cities (name TEXT, size INTEGER)"),
        call("write-query", query=f"INSERT INTO cities VALUES ('{TEXT}', 9007199254740993)"),
        call("read-query", query="SELECT * FROM cities"),
        call("read-query", query="SELECT * FROM nowhere"),
        call("write-query", query="DROP TABLE cities"),
        call("append-insight", insight="Cities are large"),
        request("resources/read", uri="memo://insights"),
        request("resources/read", uri="memo://nothing"),
    ]
    command = [peer_program("sqlite", "mcp-server-sqlite"), "--db-path", str(folder / "cities.db")]
    return PublishedServer(command, steps, "9007199254740993")


def word(folder):
    path, port = str(folder / "report.docx"), free_port()
    steps = [
        request("prompts/list"),
        request("resources/read", uri="file:///nothing"),
        call("create_document", filename=path, title="Report"),
        call("add_paragraph", filename=path, text=f"Greetings from {TEXT}"),
        call("add_heading", filename=path, text="Title", level="high"),
        call("get_document_text", filename=path),
    ]
    listen = ["MCP_TRANSPORT=streamable-http", "MCP_HOST=127.0.0.1", f"PORT={port}"]
    return PublishedServer(
        ["env", *OFFLINE, *listen, peer_program("word", "word_mcp_server")], steps, '"Greetings', port
    )


def motherduck(folder):
    steps = [
        request("prompts/list"),
        request("resources/read", uri="file:///nothing"),
        call("execute_query", sql=f"CREATE TABLE cities AS SELECT '{TEXT}' AS name, 9007199254740993 AS size"),
        call("list_columns", table="cities"),
        call("execute_query", sql="SELECT * FROM cities"),
        call("execute_query", sql="SELECT nothing FROM cities"),
        call("execute_query", sql="DROP TABLE cities"),
    ]
    port = free_port()
    options = [
        "--transport",
        "http",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--db-path",
        ":memory:",
        "--read-write",
    ]
    command = ["env", *OFFLINE, f"HOME={folder}", peer_program("fastmcp", "mcp-server-motherduck"), *options]
    return PublishedServer(command, steps, "9007199254740993", port, speaks_modern=True)


def kubernetes(folder):
    port, where = free_port(), {"apiVersion": "v1", "kind": "ConfigMap", "namespace": "shop", "name": "note"}
    note = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "note", "namespace": "shop"}}
    steps = [
        request("prompts/list"),
        request("resources/read", uri="file:///nothing"),
        call("namespaces_list"),
        call("resources_create_or_update", resource=json.dumps(note | {"data": {"text": TEXT}}, ensure_ascii=False)),
        call("resources_get", **where),
        call("resources_delete", **where),
        call("resources_get", **where),
    ]
    settings = {
        "clusters": [{"name": "mock", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "users": [{"name": "mock", "user": {}}],
        "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
        "current-context": "mock",
    }
    (kubeconfig := folder / "kubeconfig").write_text(json.dumps(settings))
    options = ["--kubeconfig", str(kubeconfig), "--cluster-provider", "kubeconfig", "--list-output", "yaml"]
    command = ["env", "-i", f"HOME={folder}", *npm_program("compiled", "kubernetes-mcp-server"), *options]
    api = [sys.executable, str(PEERS / "kubernetes_api.py"), str(port)]
    return PublishedServer(command, steps, "text: ", speaks_modern=True, service=(api, port))


def nushell(folder):
    steps = [
        call("evaluate", input=f"let city = {{name: '{TEXT}', size: 9007199254740992}}"),
        call("evaluate", input="$city | update size { $in + 1 }"),
        call("evaluate", input="$nothing"),
        call("command_help", name="str length"),
    ]
    command = ["env", "-i", f"HOME={folder}", *npm_program("compiled", "nu"), "--no-config-file", "--mcp"]
    return PublishedServer(command, steps, "9007199254740993", speaks_modern=True, direct_failure="ttlMs")


SERVERS = {
    "server-everything": everything,
    "server-filesystem": filesystem,
    "server-memory": memory,
    "server-sequential-thinking": sequential_thinking,
    "mcp-server-sqlite": sqlite,
    "office-word-mcp-server": word,
    "mcp-server-motherduck": motherduck,
    "kubernetes-mcp-server": kubernetes,
    "nushell": nushell,
}
