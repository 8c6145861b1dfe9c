"""Scripted servers that run tools as tasks, one for each era, and what clients need to follow a task."""

import asyncio
import itertools
from dataclasses import dataclass, field

from tests.support.scripted_clients import EVERYTHING, PATIENCE_SECONDS, until
from tests.support.scripted_server import CAPABILITIES, MODERN, RpcError

EXTENSION = "io.modelcontextprotocol/tasks"
RELATED = "io.modelcontextprotocol/related-task"
WITH_TASKS = EVERYTHING | {"extensions": {EXTENSION: {}}}
TIMES = {"createdAt": "2026-01-01T00:00:00Z", "lastUpdatedAt": "2026-01-01T00:00:00Z"}


@dataclass
class Job:
    id: str
    status: str = "working"
    message: str | None = None
    ending: dict | RpcError | None = None
    # Modern: the open input requests. Legacy: the questions that wait for `tasks/result`.
    requests: dict = field(default_factory=dict)
    answers: list = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def end(self, ending, status=None):
        self.ending, self.requests = ending, {}
        self.status = status or ("failed" if isinstance(ending, RpcError) else "completed")
        self.changed.set()

    def ask(self, key, params):
        self.requests[key], self.status = {"method": "elicitation/create", "params": params}, "input_required"
        self.changed.set()

    def state(self):
        return {"taskId": self.id, "status": self.status, **TIMES} | (
            {"statusMessage": self.message} if self.message else {}
        )


class _TaskServer:
    def __init__(self, server):
        self.server, self.jobs = server, []
        self._numbers = itertools.count(1)
        server.methods["tasks/get"], server.methods["tasks/cancel"] = self.get, self.cancel

    def start(self):
        self.jobs.append(Job(f"job-{next(self._numbers)}"))
        return self.jobs[-1]

    def find(self, turn):
        for job in self.jobs:
            if job.id == turn.params["taskId"]:
                return job
        raise RpcError(-32602, "Task not found")


class LegacyTasks(_TaskServer):
    """Its tools are named for their `taskSupport`. Like the TypeScript SDK, it asks only during `tasks/result`."""

    def __init__(self, server):
        super().__init__(server)
        self.support = {"required": "required", "optional": "optional", "plain": None}
        server.capabilities = CAPABILITIES | {"tasks": {"cancel": {}, "requests": {"tools": {"call": {}}}}}
        server.methods |= {"tools/list": self.list_tools, "tools/call": self.call, "tasks/result": self.result}

    async def list_tools(self, _turn):
        execution = {name: {"execution": {"taskSupport": kind}} if kind else {} for name, kind in self.support.items()}
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}} | more for name, more in execution.items()]}

    async def call(self, turn):
        name, is_task = turn.params["name"], "task" in turn.params
        if self.support[name] == (None if is_task else "required"):
            raise RpcError(-32601, "Wrong use of task")
        self.server.runs[name] += 1
        if not is_task:
            return {"content": [{"type": "text", "text": "plainly"}]}
        return {"task": self._state(self.start())}

    def _state(self, job):
        return job.state() | {"ttl": 60000, "pollInterval": 10}

    async def get(self, turn):
        return self._state(self.find(turn))

    async def cancel(self, turn):
        self.find(turn).end(RpcError(-32603, "Cancelled"), "cancelled")
        return await self.get(turn)

    async def result(self, turn):
        job = self.find(turn)
        related = {"_meta": {RELATED: {"taskId": job.id}}}
        while job.ending is None:
            job.changed.clear()
            if not job.requests:
                await job.changed.wait()
                continue
            request = job.requests.pop(next(iter(job.requests)))
            job.answers.append((await turn.ask(request["method"], request["params"] | related)).get("result"))
            job.status = "working" if job.ending is None else job.status
        if isinstance(job.ending, RpcError):
            raise job.ending
        return job.ending | related


class ModernTasks(_TaskServer):
    """`job` becomes a task. An answered key stays listed until the test moves on, as the extension allows."""

    def __init__(self, server):
        super().__init__(server)
        server.capabilities = CAPABILITIES | {"extensions": {EXTENSION: {}}}
        server.tools["job"], server.methods["tasks/update"] = self.call, self.update

    async def call(self, turn):
        if EXTENSION not in turn.params["_meta"]["io.modelcontextprotocol/clientCapabilities"].get("extensions", {}):
            raise RpcError(-32021, "Missing capability")
        return self._state(self.start()) | {"resultType": "task"}

    def _state(self, job):
        return job.state() | {"ttlMs": 60000, "pollIntervalMs": 10}

    async def get(self, turn):
        job = self.find(turn)
        more = {
            "input_required": lambda: {"inputRequests": job.requests},
            "completed": lambda: {"result": job.ending | {"resultType": "complete"}},
            "failed": lambda: {"error": job.ending.error},
        }
        return self._state(job) | more.get(job.status, dict)()

    async def update(self, turn):
        self.find(turn).answers.append(turn.params["inputResponses"])
        return {}

    async def cancel(self, turn):
        self.find(turn).end(None, "cancelled")
        return {}


async def legacy_tasks(rig, settings=None):
    tasks = LegacyTasks(await rig.server())
    await rig.serve(tasks.server, settings)
    return tasks


async def modern_tasks(rig, settings=None):
    tasks = ModernTasks(await rig.server(MODERN))
    await rig.serve(tasks.server, settings)
    return tasks


async def poll(client, task_id, status=None, **members):
    """The task, once it has this status and these members."""
    wanted = members | ({"status": status} if status else {})
    async with asyncio.timeout(PATIENCE_SECONDS):
        while True:
            task = (await client.request("tasks/get", {"taskId": task_id})).result
            if all(task.get(name) == value for name, value in wanted.items()):
                return task
            await asyncio.sleep(0.01)


async def polled_again(server, times=2):
    seen = len(server.got("tasks/get"))
    await until(lambda: len(server.got("tasks/get")) >= seen + times)
