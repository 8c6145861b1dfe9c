"""A legacy stdio server with a page on a fixed port, so that a second process of it dies. Takes the port and a log."""

import json
import os
import socket
import sys
import time
from pathlib import Path

port, log = int(sys.argv[1]), sys.argv[2]
try:
    page = socket.create_server(("127.0.0.1", port))
except OSError:
    page = None
with Path(log).open("a") as starts:
    print("started" if page else "collided", file=starts)
if page is None:
    sys.exit("The port is taken.")

for line in sys.stdin:
    message = json.loads(line)
    if message.get("method") == "initialize":
        result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "once"}}
        response = {"result": result}
    elif message.get("method") == "tools/call":
        response = {"result": {"content": [{"type": "text", "text": str(os.getpid())}]}}
    else:
        response = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **response}), flush=True)
time.sleep(0.1)  # it keeps the port for a moment while it shuts down
