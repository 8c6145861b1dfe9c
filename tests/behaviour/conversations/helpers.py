"""Clients that return cookies, and how to read what the gateway says of lost state."""

from tests.support.scripted_clients import until
from tests.support.scripted_server import text


async def connected(rig, capabilities=None, headers=None, **options):
    """A modern client that has made its discovery, and sends back the cookie that it got."""
    client = rig.modern(capabilities, headers, **options)
    client.headers["Cookie"] = (await client.request("server/discover")).headers["Set-Cookie"].partition(";")[0]
    return client


async def where(client, **arguments):
    """The server's session that the call ran on, or "lost" if the call was refused because state was lost."""
    reply = await client.call("where", arguments)
    if reply.result.get("_meta", {}).get("mcp-era-gateway/state") != "lost":
        return reply.text
    return "lost" if reply.result.get("isError") else f"{reply.text}, lost"


async def with_targets(rig):
    """A server whose `use` chooses a target for the session. `write` adds that target to `server.written`."""
    server = await rig.server()
    server.written = []

    @server.tool
    async def use(turn):
        turn.session.state["target"] = turn.arguments["target"]
        return await read(turn)

    @server.tool
    async def write(turn):
        server.written.append(turn.session.state.get("target", "default"))
        return await read(turn)

    @server.tool
    async def read(turn):
        return text(turn.session.state.get("target", "default"))

    async def list_tools(turn):
        hints = {name: {"readOnlyHint": name == "read"} for name in server.tools}
        return {"tools": [{"name": n, "inputSchema": {"type": "object"}, "annotations": hints[n]} for n in hints]}

    server.methods["tools/list"] = list_tools
    return server


async def restart(server):
    """Makes a scripted server forget its sessions, which the gateway finds out with its next request."""
    server.sessions.clear()


async def closed(server, *remaining):
    await until(lambda: list(server.sessions) == list(remaining))
