"""A server that asks in either era, and the console's pages as text."""

from html.parser import HTMLParser

from tests.support.scripted_server import MODERN, form, text

LEGACY = "2025-11-25"
_VOID = {"meta", "link", "br", "wbr", "input"}


class Node:
    def __init__(self, tag="", attributes=()):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    def all(self, name):
        """Descendants with this tag, class or id."""
        found = []
        for child in self.children:
            if isinstance(child, Node):
                if name in (child.tag, child.attributes.get("id"), *child.attributes.get("class", "").split()):
                    found.append(child)
                found += child.all(name)
        return found

    @property
    def raw(self):
        return "".join(child if isinstance(child, str) else child.raw for child in self.children)

    @property
    def text(self):
        return " ".join(self.raw.split())


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.path = [Node()]

    def handle_starttag(self, tag, attributes):
        self.path[-1].children.append(node := Node(tag, attributes))
        if tag not in _VOID:
            self.path.append(node)

    def handle_endtag(self, tag):
        assert self.path.pop().tag == tag

    def handle_data(self, data):
        self.path[-1].children.append(data)


def url(rig, path="/console"):
    return f"http://{rig.gateway.admin_address}{path}"


async def page(rig, path="/console"):
    async with rig.http.get(url(rig, path)) as response:
        assert response.status == 200, await response.text()
        parser = _Parser()
        parser.feed(await response.text())
    return parser.path[0]


async def rows(rig, section, query=""):
    bodies = (await page(rig, f"/console{query}")).all(section)[0].all("tbody")
    return [[cell.text for cell in row.all("th") + row.all("td")] for body in bodies for row in body.all("tr")]


async def ladder(rig, index=0):
    """Of the latest call, or an earlier one: `PATH LABEL DETAIL` for each step."""
    steps = (await page(rig)).all("steps")[index].all("li")
    return [f"{step.attributes['class'].split()[0]} {step.all('message')[0].text}" for step in steps]


async def asking_server(rig, revision=LEGACY, settings=None, *, tool="deploy", message="Sure?"):
    """`tool` asks once and echoes the answer, and `echo` returns its arguments."""
    server = await rig.server(revision)

    async def ask(turn):
        if revision != MODERN:
            answer = (await turn.ask("elicitation/create", form(message))).get("result", {})
        elif (answer := turn.params.get("inputResponses", {}).get("answer")) is None:
            requests = {"answer": {"method": "elicitation/create", "params": form(message)}}
            return {"resultType": "input_required", "inputRequests": requests, "requestState": "servers-own-state"}
        return text(answer.get("content", {}).get("answer", "no"))

    @server.tool
    async def echo(turn):
        return text("echo", structuredContent=turn.arguments)

    server.tools[tool] = ask
    await rig.serve(server, settings)
    return server


def named(name, version="1.0"):
    return {"io.modelcontextprotocol/clientInfo": {"name": name, "version": version}}
