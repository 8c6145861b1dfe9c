"""What the Python client drivers share: a script in on standard input, a transcript out on standard output.

tests/support/clients.py writes the one and reads the other. node/client_script.mjs does the same for TypeScript.
"""

import json
import os
import sys

from mcp import StdioServerParameters, types


def wire(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True) if model is not None else {}


class Script:
    def __init__(self):
        self.settings = json.load(sys.stdin)
        self.questions = []
        self.notifications = []

    def stdio_parameters(self):
        command, *args = self.settings["command"]
        env = dict(os.environ) if self.settings["passesEnvironment"] else None
        return StdioServerParameters(command=command, args=args, env=env)

    def callbacks(self):
        """Keyword arguments for a client of either SDK, which declares the capabilities that it has callbacks for."""
        by_capability = {
            "elicitation": ("elicitation_callback", self.elicit),
            "sampling": ("sampling_callback", self.sample),
            "roots": ("list_roots_callback", self.list_roots),
        }
        return dict((by_capability[name] for name in self.settings["capabilities"]), message_handler=self.notice)

    async def elicit(self, _context, params):
        asked = wire(params)
        self.questions.append({"method": "elicitation/create", "params": asked})
        if self.settings["action"] != "accept" or "requestedSchema" not in asked:
            return types.ElicitResult(action=self.settings["action"])
        fields = asked["requestedSchema"]["properties"]
        content = {name: value for name, value in self.settings["answers"].items() if name in fields}
        return types.ElicitResult(action="accept", content=content)

    async def sample(self, _context, params):
        self.questions.append({"method": "sampling/createMessage", "params": wire(params)})
        content = types.TextContent(type="text", text=self.settings["sample"])
        return types.CreateMessageResult(role="assistant", content=content, model="test-model")

    async def list_roots(self, _context):
        self.questions.append({"method": "roots/list", "params": {}})
        return types.ListRootsResult(roots=[types.Root(uri=uri) for uri in self.settings["roots"]])

    async def notice(self, message):
        if isinstance(message, Exception):
            print(f"the client reported: {message!r}", file=sys.stderr)
        elif hasattr(message, "model_dump"):
            self.notifications.append(wire(message))

    async def play(self, client, error_type):
        """Sends each step through the SDK's own method for it, so that the SDK's checks apply."""
        outcomes = []
        for step in self.settings["steps"]:
            try:
                outcomes.append({"result": wire(await METHODS[step["method"]](client, **step["params"]))})
            except error_type as error:
                outcomes.append({"error": wire(error.error)})
        return outcomes

    def report(self, revision, outcomes):
        seen = {"questions": self.questions, "notifications": self.notifications}
        json.dump({"revision": revision, "outcomes": outcomes, **seen}, sys.stdout)


async def want_progress(*_):
    """Makes the SDK send a progress token. `Script.notice` records the notifications."""


METHODS = {
    "ping": lambda client: client.send_ping(),
    "tools/list": lambda client: client.list_tools(),
    "tools/call": lambda client, name, arguments: client.call_tool(name, arguments, progress_callback=want_progress),
    "prompts/list": lambda client: client.list_prompts(),
    "prompts/get": lambda client, name, arguments=None: client.get_prompt(name, arguments),
    "resources/list": lambda client: client.list_resources(),
    "resources/templates/list": lambda client: client.list_resource_templates(),
    "resources/read": lambda client, uri: client.read_resource(uri),
    "resources/subscribe": lambda client, uri: client.subscribe_resource(uri),
    "resources/unsubscribe": lambda client, uri: client.unsubscribe_resource(uri),
}
