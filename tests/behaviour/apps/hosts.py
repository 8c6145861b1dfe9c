UI = "io.modelcontextprotocol/ui"
MIME_TYPE = "text/html;profile=mcp-app"
APP_HOST = {"elicitation": {"form": {}, "url": {}}, "extensions": {UI: {"mimeTypes": [MIME_TYPE], "elicitation": {}}}}


async def server_capabilities(client):
    greeting = getattr(client, "greeting", None) or await client.request("server/discover")
    return greeting.result["capabilities"]
