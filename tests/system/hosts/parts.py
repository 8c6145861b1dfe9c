"""What the tests of hosts share: entries for servers, and a person with a browser."""

import json
import re
import shlex
import urllib.parse
import urllib.request
from html.parser import HTMLParser

from tests.support.peers import node_program
from tests.support.processes import wait_until

CONFIRM_RULE = "rules: [{match: {route: guarded, tool: sleep}, confirm: true}]"


def entry(command, **members):
    return {"command": command[0], "args": command[1:], **members}


def write_script(path, *lines):
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)
    return str(path)


def thinking_server(folder, name, *first):
    """A published server that counts its calls. Each of its processes adds its id to NAME.pids."""
    command = shlex.join(node_program("mcp-server-sequential-thinking"))
    return entry([write_script(folder / f"{name}.sh", f"echo $$ >>{folder}/{name}.pids", *first, f"exec {command}")])


def launches(folder, name):
    return [int(line) for line in (folder / f"{name}.pids").read_text().split()]


def think(chat, server):
    """The server's count, or else the text that the model is shown."""
    # Some hosts stop a model that repeats a call.
    thought = f"Thought {len(chat.prompt.whole)}"
    shown = chat.call(
        server, "sequentialthinking", thought=thought, thoughtNumber=1, totalThoughts=9, nextThoughtNeeded=True
    )
    count = re.search(r"thoughtHistoryLength\W+(\d+)", shown)
    return int(count[1]) if count else shown


def member_of(shown, name):
    """From JSON in a result, which a host may have quoted once more."""
    return json.loads(re.search(rf'"{name}": ?("[^"]*"|\d+)', shown.replace("\\", ""))[1])


class _Form(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.inputs = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        if tag == "input" and "name" in dict(attributes):
            self.inputs.append(dict(attributes))


class Person:
    """`browser` is for the variable BROWSER. It only notes the pages that it is asked to open."""

    def __init__(self, folder):
        self._pages, self._seen = folder / "pages", 0
        self._pages.touch()
        self.browser = write_script(folder / "browser", f'echo "$1" >>{self._pages}')

    def next_link(self):
        [link] = wait_until(lambda: self._pages.read_text().split()[self._seen :], "the browser to open")
        self._seen += 1
        return link

    def accept(self, link, text):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(link) as page:
            fields = {each["name"]: each.get("value") or text for each in _Form(page.read().decode()).inputs}
        opener.open(link, urllib.parse.urlencode(fields | {"action": "accept"}).encode()).close()
