"""Just enough of Kubernetes' API for kubernetes-mcp-server: one namespace, with ConfigMaps. It takes a port."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

VERBS = ["get", "list", "patch", "delete"]
NAMESPACE = {"kind": "Namespace", "apiVersion": "v1", "metadata": {"name": "shop"}}
objects = {
    "/version": {"major": "1", "minor": "34", "gitVersion": "v1.34.0"},
    "/api": {"kind": "APIVersions", "versions": ["v1"]},
    "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": []},
    "/api/v1": {
        "kind": "APIResourceList",
        "groupVersion": "v1",
        "resources": [
            {"name": "namespaces", "kind": "Namespace", "namespaced": False, "verbs": VERBS},
            {"name": "configmaps", "kind": "ConfigMap", "namespaced": True, "verbs": VERBS},
        ],
    },
    "/api/v1/namespaces": {"kind": "NamespaceList", "apiVersion": "v1", "items": [NAMESPACE]},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(objects.get(self.place))

    def do_PATCH(self):
        objects[self.place] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(objects[self.place])

    def do_DELETE(self):
        self.reply(objects.pop(self.place, None))

    @property
    def place(self):
        return self.path.partition("?")[0]

    def reply(self, found):
        missing = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "NotFound", "code": 404}
        self.send_response(200 if found else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(found or missing | {"message": f"{self.place} not found"}).encode())


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
