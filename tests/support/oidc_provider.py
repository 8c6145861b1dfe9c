"""npm's `oidc-provider`, which is certified and stricter than a mock, and a person who signs in at it."""

import html
import json
import re

from yarl import URL

from tests.support.peers import node_script
from tests.support.processes import free_port

_MAX_PAGES = 6


def start_oidc_provider(start_process, **configuration):
    """Returns the issuer's URL. `configuration` replaces members of the provider's, such as `clients`."""
    port = free_port()
    start_process(node_script("oidc_provider.mjs", port, json.dumps(configuration), node=22), port=port)
    return f"http://127.0.0.1:{port}"


async def sign_in_at(browser, address, name="alice"):
    """Signs in as NAME@example.com and consents. Returns the response at which the redirects end, with its body read.

    `browser` is an aiohttp session with `CookieJar(unsafe=True)`.
    """
    response = await browser.get(URL(address, encoded=True))
    for _ in range(_MAX_PAGES):
        page = await response.text()
        if (prompt := re.search(r'name="prompt" value="(\w+)"', page)) is None:
            return response
        action = URL(html.unescape(re.search(r'action="([^"]+)"', page)[1]))
        form = {"prompt": prompt[1], "login": name, "password": "any"}
        response = await browser.post(response.url.join(action), data=form)
    raise AssertionError(f"the provider keeps asking: {page}")
