"""Clients that return cookies, and how to read what the gateway says of lost state."""

from tests.support.scripted_clients import until


async def connected(rig, capabilities=None, headers=None, **options):
    """A modern client that has made its discovery, and sends back the cookie that it got."""
    client = rig.modern(capabilities, headers, **options)
    client.headers["Cookie"] = (await client.request("server/discover")).headers["Set-Cookie"].partition(";")[0]
    return client


async def where(client, **arguments):
    """The server's session that the call ran on, and whether the result says that state was lost."""
    reply = await client.call("where", arguments)
    lost = reply.result.get("_meta", {}).get("mcp-era-gateway/state")
    return reply.text + ("" if lost is None else f", {lost}")


async def restart(server):
    """Makes a scripted server forget its sessions, which the gateway finds out with its next request."""
    server.sessions.clear()


async def closed(server, *remaining):
    await until(lambda: list(server.sessions) == list(remaining))
