"""With default settings and the official clients, no call runs on the wrong state."""

import asyncio
import json

import mcp
import pytest

from tests.behaviour.bridging.helpers import ALICE
from tests.behaviour.conversations.helpers import restart, with_targets
from tests.behaviour.conversations.live_clients import Model, TypeScriptClient, texts
from tests.support.gateways import gateway_command
from tests.support.peers import node_program
from tests.support.processes import free_port
from tests.support.scripted_clients import until
from tests.support.scripted_server import MODERN
from tests.support.tools import require

pytestmark = pytest.mark.slow

PUBLIC = {"public_url": "https://mcp.example", "auth.allow_unauthenticated": True}
NGINX = """
daemon off; pid {folder}/pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder};
    fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {gateway}; }} }}
}}
"""


async def serve(rig, settings=None):
    await rig.serve(server := await with_targets(rig), settings)
    return server, rig.gateway.url_of("default")


async def test_two_scripts_with_one_key_are_refused_before_either_writes_to_the_others_target(rig):
    server, url = await serve(rig)
    first = await TypeScriptClient.connect(rig, url, ALICE)
    assert (first.revision, texts(await first.call("use", target="sandbox"))) == (MODERN, ["sandbox"])
    second = await TypeScriptClient.connect(rig, url, ALICE)
    for refused in (await second.call("use", target="production"), await first.call("write")):
        assert refused["isError"]
        assert all(word in texts(refused)[0] for word in ("open_session", "sessions.state: none", "prefer_legacy"))
    assert server.runs == {"use": 1}


@pytest.mark.parametrize("kind", ["models", "prefer_legacy"])
async def test_two_clients_with_one_key_each_write_to_their_own_target(rig, kind):
    server, url = await serve(rig, {"sessions.prefer_legacy": kind == "prefer_legacy"})
    clients = [await TypeScriptClient.connect(rig, url, ALICE) for _ in range(2)]
    first, second = map(Model, clients) if kind == "models" else clients
    await first.call("use", target="sandbox")
    await second.call("use", target="production")
    await first.call("write")
    assert server.written == ["sandbox"]


@pytest.mark.parametrize("mode", ["auto", MODERN, "legacy"])
async def test_after_the_server_restarts_a_write_is_an_error_that_the_model_reads(rig, mode):
    server, url = await serve(rig)
    async with mcp.Client(url, mode=mode) as client:
        await client.call_tool("use", {"target": "sandbox"})
        await client.call_tool("write", {})
        await restart(server)
        refused = await client.call_tool("write", {})
        assert (refused.is_error, refused.structured_content, server.written) == (True, None, ["sandbox"])
        assert all(words in refused.content[0].text for words in ("state is gone", "not run", "sent again"))
        await client.call_tool("write", {})
    assert server.written == ["sandbox", "default"]


async def test_each_chat_of_a_host_on_stdio_counts_from_one(rig):
    command = gateway_command("stdio", "--", *node_program("mcp-server-sequential-thinking"))
    host = await TypeScriptClient.connect(rig, command, name="codex-mcp-client")
    assert (host.revision, [tool["name"] for tool in await host.tools()]) == (MODERN, ["sequentialthinking"])
    thought = {"thought": "Hm.", "thoughtNumber": 1, "totalThoughts": 4, "nextThoughtNeeded": True}
    results = [await host.call("sequentialthinking", {"threadId": chat}, **thought) for chat in "aaba"]
    assert [json.loads(texts(result)[0])["thoughtHistoryLength"] for result in results] == [1, 2, 1, 3]


async def test_an_anonymous_script_is_told_that_nothing_was_kept_and_a_model_keeps_its_state(rig):
    server, url = await serve(rig, PUBLIC)
    client = await TypeScriptClient.connect(rig, url)
    target, note = texts(await client.call("use", target="sandbox"))
    assert (target, "nothing of it was kept" in note, "open_session" in note) == ("sandbox", True, True)
    assert texts(await client.call("read")) == ["default"]
    model = Model(client)
    await model.call("use", target="sandbox")
    assert (texts(await model.call("write")), server.written) == (["sandbox"], ["sandbox"])


async def test_a_live_client_whose_process_made_way_for_short_lived_ones_is_told_first(rig, start_peer):
    await rig.serve(start_peer("legacy", "stdio").command, {"sessions.max_per_caller": 2})  # the default is 16
    url = rig.gateway.url_of("default")
    async with mcp.Client(url) as live:
        await live.call_tool("count", {})
        for _ in range(2):
            async with mcp.Client(url) as passing:
                assert (await passing.call_tool("count", {})).content[0].text == "1"
        refused, again = await live.call_tool("count", {}), await live.call_tool("count", {})
    assert (refused.is_error, "state is gone" in refused.content[0].text, again.content[0].text) == (True, True, "1")


async def test_sixteen_short_lived_clients_that_only_read_leave_a_live_ones_state(rig):
    server, url = await serve(rig, {"sessions.max_per_caller": 16})  # as on stdio
    async with mcp.Client(url) as live:
        await live.list_tools()
        await live.call_tool("use", {"target": "sandbox"})
        for _ in range(16):
            async with mcp.Client(url) as passing:
                await passing.call_tool("read", {})
        await live.call_tool("write", {})
    assert server.written == ["sandbox"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"upstream.headers": {"Authorization": "Bearer own"}, "auth.allow_unauthenticated": True}],
    ids=["the server may check", "open access is meant"],
)
async def test_anonymous_users_behind_a_plain_nginx_are_apart(rig, tmp_path, settings):
    server, url = await serve(rig, settings)
    port = free_port()
    (config := tmp_path / "nginx.conf").write_text(
        NGINX.format(folder=tmp_path, port=port, gateway=url[: -len("/mcp")])
    )
    nginx = await asyncio.create_subprocess_exec(
        require("nginx"), "-e", "stderr", "-c", config, "-g", "master_process off;"
    )
    rig.stack.push_async_callback(nginx.wait)
    rig.stack.callback(nginx.terminate)
    await until((tmp_path / "pid").exists)
    first, second = [await TypeScriptClient.connect(rig, f"http://127.0.0.1:{port}/mcp") for _ in range(2)]
    assert "nothing of it was kept" in texts(await first.call("use", target="production"))[1]
    await second.call("write")
    assert server.written == ["default"]


@pytest.mark.parametrize(("settings", "headers"), [(None, ALICE), (PUBLIC, None)], ids=["one key", "no credentials"])
async def test_two_models_that_follow_the_schemas_each_keep_their_own_page(rig, playwright, page, settings, headers):
    await rig.serve(playwright, settings)
    url = rig.gateway.url_of("default")
    first, second = [Model(await TypeScriptClient.connect(rig, url, headers)) for _ in range(2)]
    await first.call("browser_navigate", url=f"{page}first")
    await second.call("browser_navigate", url=f"{page}second")
    for model, own in ((first, "first"), (second, "second")):
        assert f"Page URL: {page}{own}" in texts(await model.call("browser_snapshot"))[0]
