"""The real gateway in the test's own event loop, on real sockets, with a clock that the test moves."""

import contextlib

import aiohttp

from gateway.app import Gateway
from gateway.config.load import load_settings
from tests.support.clock import ManualClock
from tests.support.scripted_clients import LegacyClient, ModernClient
from tests.support.scripted_server import ScriptedServer


class Rig:
    """The `rig` fixture. Everything that it starts ends with the test."""

    def __init__(self):
        self.clock = ManualClock()
        self.stack = contextlib.AsyncExitStack()
        self.gateway = None

    async def __aenter__(self):
        # No reuse, so that a hang-up is a closed socket and a restart meets no stale connection.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self.http = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        return self

    async def __aexit__(self, *error):
        await self.stack.aclose()
        await self.http.close()

    async def server(self, revision="2025-11-25", port=0):
        server = await ScriptedServer(revision).start(port)
        self.stack.push_async_callback(server.close)
        return server

    async def serve(self, target=None, settings=None, *, config=None, clock=None, store=None):
        """`target` is a scripted server, a URL or a command; `settings` maps dotted paths to values."""
        flags = {"listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0"}
        if isinstance(target, list):
            flags["upstream.command"] = list(map(str, target))
        elif target is not None:
            flags["upstream.url"] = getattr(target, "url", target)
        gateway = Gateway(load_settings(flags | (settings or {}), {}, config), clock or self.clock, store)
        self.gateway = await self.stack.enter_async_context(gateway)
        return gateway

    def modern(self, capabilities=None, headers=None, *, url=None):
        return ModernClient(self.http, url or self.gateway.url_of("default"), capabilities, headers)

    async def legacy(self, revision="2025-11-25", capabilities=None, headers=None, *, url=None):
        client = LegacyClient(self.http, url or self.gateway.url_of("default"), capabilities, headers)
        return await client.initialize(revision)

    def metric(self, name, **labels):
        """The sum of the samples called `name` that have these labels."""
        samples = (sample for family in self.gateway.metrics.registry.collect() for sample in family.samples)
        return sum(item.value for item in samples if item.name == name and labels.items() <= item.labels.items())
