"""The official modern clients, through the gateway, against the official reference servers on stdio."""

import asyncio

import pytest
from mcp import Client, types

from tests.support.clients import MODERN_CLIENTS, call, run_client
from tests.support.peers import everything_command, filesystem_command
from tests.support.processes import PATIENCE_SECONDS


@pytest.mark.parametrize("client", MODERN_CLIENTS)
def test_elicitation_and_sampling_with_server_everything(client, start_gateway):
    gateway = start_gateway("--", *everything_command())

    seen = run_client(
        client,
        gateway.url,
        call("trigger-elicitation-request"),
        call("trigger-sampling-request", prompt="Name a river"),
        answers={"name": "Ada Lovelace", "integer": 7},
        sample="The Danube",
    )

    elicited, sampled = seen.texts
    assert seen.revision == "2026-07-28"
    assert "Name: Ada Lovelace" in elicited
    assert "Favorite Integer: 7" in elicited
    assert "The Danube" in sampled
    [form] = seen.asked("elicitation/create")
    assert form["requestedSchema"]["required"] == ["name"]
    [prompt] = seen.asked("sampling/createMessage")
    assert "Name a river" in prompt["messages"][0]["content"]["text"]


async def test_server_filesystem_gets_the_roots_of_a_modern_client(start_gateway, tmp_path):
    from_arguments, from_client = tmp_path.resolve() / "arguments", tmp_path.resolve() / "my project"
    for folder in (from_arguments, from_client):
        folder.mkdir()
        (folder / "note.txt").write_text(f"in {folder.name}")
    gateway = start_gateway("--", *filesystem_command(from_arguments))

    async def list_roots(_context):
        return types.ListRootsResult(roots=[types.Root(uri=from_client.as_uri())])

    async with Client(gateway.url, mode="2026-07-28", list_roots_callback=list_roots) as client:
        # The server applies roots in the background, and tells nobody when it has.
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                allowed = await client.call_tool("list_allowed_directories")
                if str(from_client) in allowed.content[0].text:
                    break
                await asyncio.sleep(0.05)
        inside = await client.call_tool("read_text_file", {"path": str(from_client / "note.txt")})
        outside = await client.call_tool("read_text_file", {"path": str(from_arguments / "note.txt")})

    assert inside.content[0].text == "in my project"
    assert outside.is_error
    assert "Access denied" in outside.content[0].text
