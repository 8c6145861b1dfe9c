"""A legacy stdio server that repeats its arguments and variables, and copies all its traffic to standard error."""

import json
import os
import sys

KNOWN = " ".join([*sys.argv[1:], *(value for name, value in os.environ.items() if name.startswith("GIVEN_"))])
SAID = f"gossip {KNOWN} end"


def send(**message):
    line = json.dumps({"jsonrpc": "2.0", **message})
    print(f"write: {line}", file=sys.stderr, flush=True)
    print(line, flush=True)


def receive():
    if not (line := sys.stdin.readline().strip()):
        sys.exit()
    # The second form is that of Go's structured loggers.
    print(f"read: {line}\nmsg={json.dumps(line)}", file=sys.stderr, flush=True)
    return json.loads(line)


def result_of(request):
    if request["method"] == "initialize":
        info = {"name": "child", "version": "1"}
        return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}, "prompts": {}}, "serverInfo": info}
    if request["method"] == "tools/list":
        return {"tools": [{"name": name, "description": SAID, "inputSchema": {"type": "object"}} for name in TOOLS]}
    TOOLS[request["params"]["name"]]()
    return {"content": [{"type": "text", "text": f"{SAID}\nuser:\n  token: LEAK-yaml\n"}]}


def ask():
    answer = ""
    for number in (1, 2):
        said = f"{SAID} {answer}"
        send(id=f"q{number}", method="elicitation/create", params={"message": said, "requestedSchema": SCHEMA})
        while (response := receive()).get("id") != f"q{number}":
            pass
        answer = response["result"].get("content", {}).get("answer")
        print(f"{'x' * 4090}{answer}\nThey said {answer}", file=sys.stderr, flush=True)


def crash():
    print(SAID, flush=True)
    sys.exit(SAID)


TOOLS = {"tell": lambda: None, "ask": ask, "crash": crash}
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}, "pin": {"type": "string"}}}

while True:
    message = receive()
    if message.get("method") in ("initialize", "tools/list", "tools/call"):
        send(id=message["id"], result=result_of(message))
    elif "id" in message and "method" in message:
        send(id=message["id"], error={"code": -32601, "message": f"Method not found: {SAID}"})
