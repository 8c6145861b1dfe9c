"""The yardstick: a plain aiohttp and uvloop reverse proxy that translates nothing.

Usage: relay PORT URL [SMALL_URL]. It serves the first server at /mcp, and the second at /small/mcp.
"""

import sys

import aiohttp
import uvloop
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "host"}
SESSION = web.AppKey("session", aiohttp.ClientSession)
UPSTREAMS = web.AppKey("upstreams", dict)


def end_to_end(headers):
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in HOP_BY_HOP)


async def relay(request):
    body = await request.read()
    session, url = request.app[SESSION], request.app[UPSTREAMS][request.path]
    async with session.request(request.method, url, headers=end_to_end(request.headers), data=body) as upstream:
        response = web.StreamResponse(status=upstream.status, headers=end_to_end(upstream.headers))
        await response.prepare(request)
        async for chunk in upstream.content.iter_any():
            await response.write(chunk)
    await response.write_eof()
    return response


async def client_session(app):
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    ) as app[SESSION]:
        yield


def main(port, *upstreams):
    app = web.Application(client_max_size=32 * 2**20)
    app[UPSTREAMS] = dict(zip(("/mcp", "/small/mcp"), map(URL, upstreams), strict=False))
    app.cleanup_ctx.append(client_session)
    for path in app[UPSTREAMS]:
        app.router.add_route("*", path, relay)
    web.run_app(app, host="127.0.0.1", port=int(port), access_log=None, print=None, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    main(*sys.argv[1:])
