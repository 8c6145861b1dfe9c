"""A small 2026-07-28 client."""

import itertools
from collections.abc import Callable

import aiohttp

from gateway.core.wire import codec, headers, jsonrpc, mcp, sse
from gateway.core.wire.codec import Json

REVISION = "2026-07-28"
_ENVELOPE = {mcp.META_VERSION: REVISION, mcp.META_CAPABILITIES: {"elicitation": {"form": {}}}}


class ModernClient:
    """`on_send` and `on_receive` get each message."""

    def __init__(
        self, http: aiohttp.ClientSession, url: str, on_send: Callable[[Json], None], on_receive: Callable[[Json], None]
    ) -> None:
        self._http = http
        self._url = url
        self._on_send = on_send
        self._on_receive = on_receive
        self._ids = itertools.count(1)

    async def call_tool(self, params: Json) -> Json:
        """Returns the whole response."""
        request = jsonrpc.request(next(self._ids), mcp.CALL_TOOL, params | {"_meta": _ENVELOPE})
        mirrored = {headers.VERSION: REVISION, headers.METHOD: mcp.CALL_TOOL, headers.NAME: params["name"]}
        accepted = {"Accept": f"application/json, {sse.CONTENT_TYPE}"}
        self._on_send(request)
        async with self._http.post(self._url, json=request, headers=mirrored | accepted) as reply:
            body = await reply.read()
            if reply.content_type == sse.CONTENT_TYPE:
                body = sse.Parser(len(body)).feed(body)[-1].data
        response: Json = codec.loads(body)
        self._on_receive(response)
        return response
