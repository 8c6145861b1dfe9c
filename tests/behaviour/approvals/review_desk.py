"""The review page of both review servers. Its cases live in one process, on one port."""

import asyncio
import secrets
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs


@dataclass
class Case:
    id: str
    token: str
    url: str
    decision: asyncio.Future = field(default_factory=lambda: asyncio.get_running_loop().create_future())


class Desk:
    """A person decides with a POST of `token` and `action` to /review/ID/respond. Nobody may fetch the page first."""

    def __init__(self, port, token=None):
        self.cases = cases = {}
        self.visits = visits = []
        self._port, self._token = port, token

        class Page(BaseHTTPRequestHandler):
            def do_GET(self):
                visits.append(self.path)
                self._answer(200)

            def do_POST(self):
                given = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
                case = cases.get(self.path.removeprefix("/review/").removesuffix("/respond"))
                if case is None or given["token"] != [case.token]:
                    self._answer(403)
                    return
                case.decision.get_loop().call_soon_threadsafe(case.decision.set_result, given["action"][0])
                self._answer(200)

            def _answer(self, status):
                self.send_response(status)
                self.end_headers()

        threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", port), Page).serve_forever, daemon=True).start()

    def open_case(self):
        case_id, token = f"review_{len(self.cases) + 1}", self._token or secrets.token_hex(8)
        self.cases[case_id] = Case(case_id, token, f"http://127.0.0.1:{self._port}/review/{case_id}?token={token}")
        return self.cases[case_id]

    def report(self, case):
        return f"{case.id}: {case.decision.result()}, {len(self.visits)} page visits"
