"""A legacy stdio server whose only tool tells its process id and some of its variables."""

import json
import os
import sys

for line in sys.stdin:
    message = json.loads(line)
    if "id" not in message:
        continue
    if message["method"] == "initialize":
        info = {"name": "environment", "version": "1"}
        reply = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": info}}
    elif message["method"] == "tools/call":
        seen = {"pid": os.getpid(), "token": os.environ.get("USER_TOKEN"), "own": os.environ.get("OWN_TOKEN")}
        reply = {"result": {"content": [], "structuredContent": seen}}
    else:
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
