"""A stdio server that starts at once: `stdio_server.py legacy|modern|dual`. Its tools tell of the process."""

import json
import os
import sys

ERA = sys.argv[1]
MODERN = "2026-07-28"
FORM = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {"answer": {"type": "string"}}}}
eras_seen, asking, held = set(), {}, []


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def finish(request_id, value, **members):
    send(id=request_id, result={"content": [{"type": "text", "text": json.dumps(value)}], **members})


def log(data):
    send(method="notifications/message", params={"level": "error", "data": data})


def call(request_id, params, members):
    name = params["name"]
    if name == "deploy":
        asking[f"q{request_id}"] = request_id
        send(id=f"q{request_id}", method="elicitation/create", params=FORM)
    elif name == "hang":
        held.append(request_id)
        send(method="notifications/progress", params={"progressToken": params["_meta"]["progressToken"], "progress": 0})
    elif name == "log":
        log(params["arguments"]["line"])
        finish(request_id, None, **members)
    elif name == "crash":
        sys.exit(3)
    else:
        finish(request_id, {"pid": os.getpid(), "env": dict(os.environ), "eras": sorted(eras_seen)}, **members)


for line in sys.stdin:
    message = json.loads(line)
    method, params, request_id = message.get("method"), message.get("params", {}), message.get("id")
    if method is None:
        finish(asking.pop(request_id), message.get("result"))
    if method is None or request_id is None:
        continue
    era = "modern" if "io.modelcontextprotocol/protocolVersion" in params.get("_meta", {}) else "legacy"
    eras_seen.add(era)
    members = {"resultType": "complete"} if era == "modern" else {}
    described = {"capabilities": {"tools": {}, "logging": {}}, **members}
    if ERA not in (era, "dual"):
        send(id=request_id, error={"code": -32601, "message": "Method not found"})
    elif method == "initialize":
        info = {"name": "child", "version": "1"}
        send(id=request_id, result=described | {"protocolVersion": "2025-11-25", "serverInfo": info})
    elif method == "server/discover":
        send(id=request_id, result=described | {"supportedVersions": [MODERN], "ttlMs": 0, "cacheScope": "private"})
    elif method == "tools/call":
        call(request_id, params, members)
    else:
        send(id=request_id, result={"tools": [], **members} if method == "tools/list" else members)
