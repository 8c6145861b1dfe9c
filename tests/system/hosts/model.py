"""A model on loopback that says what the test tells it to, in the three APIs that the hosts speak."""

import itertools
import json
import queue
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_numbers = itertools.count(1)


@dataclass
class Prompt:
    """One request of a host to its model."""

    tools: dict[str, dict]  # by the name that the host shows, with what names the tool in a call
    last_result: str | None
    whole: str


def _text(content):
    if isinstance(content, list):
        return "\n".join(part.get("text", "") for part in content)
    return content


class ChatCompletions:
    def read(self, body):
        tools = {tool["function"]["name"]: {"name": tool["function"]["name"]} for tool in body.get("tools") or ()}
        return tools, [_text(message["content"]) for message in body["messages"] if message["role"] == "tool"]

    def write(self, tool, arguments):
        delta = {"role": "assistant", "content": "Done."}
        if tool:
            function = {**tool, "arguments": json.dumps(arguments)}
            call = {"index": 0, "id": f"call_{next(_numbers)}", "type": "function", "function": function}
            delta = {"role": "assistant", "tool_calls": [call]}
        last = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if tool else "stop"}
        chunk = {"id": f"chat_{next(_numbers)}", "object": "chat.completion.chunk", "model": "scripted"}
        return [{**chunk, "choices": [choice]} for choice in ({"index": 0, "delta": delta}, last)]


class Responses:
    def read(self, body):
        groups = [tool for tool in body.get("tools") or () if tool["type"] == "namespace"]
        tools = {
            f"{group['name']}__{tool['name']}": {"namespace": group["name"], "name": tool["name"]}
            for group in groups
            for tool in group["tools"]
        }
        return tools, [_text(item["output"]) for item in body["input"] if item.get("type") == "function_call_output"]

    def write(self, tool, arguments):
        number = next(_numbers)
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
        if tool:
            item = {"type": "function_call", "call_id": f"call_{number}", **tool, "arguments": json.dumps(arguments)}
        response = {"id": f"response_{number}"}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        ]


class GenerateContent:
    def read(self, body):
        declared = [tool for group in body.get("tools") or () for tool in group.get("functionDeclarations", ())]
        parts = [part for content in body["contents"] for part in content["parts"]]
        responses = [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]
        results = [response.get("output") or response.get("error") for response in responses]
        return {tool["name"]: {"name": tool["name"]} for tool in declared}, results

    def write(self, tool, arguments):
        part = {"functionCall": {**tool, "args": arguments}} if tool else {"text": "Done."}
        return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        whole = self.rfile.read(int(self.headers["Content-Length"])).decode()
        model = self.server
        tools, results = model.api.read(json.loads(whole))
        reply = None, None
        if tools:  # a request without tools is for something on the side, such as the chat's title
            model.prompts.put(Prompt(tools, results[-1] if results else None, whole))
            reply = model.replies.get()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write("".join(f"data: {json.dumps(event)}\n\n" for event in model.api.write(*reply)).encode())

    def log_message(self, *_):
        pass


class ScriptedModel(ThreadingHTTPServer):
    """Each request waits in `prompts` until `replies` has a tool with its arguments, or two Nones to end the turn."""

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api = api
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.prompts, self.replies = queue.SimpleQueue(), queue.SimpleQueue()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
